"""Boards in one SQLite file, which any number of processes on one machine may share."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec

from blackboard.core.arguments import Duration
from blackboard.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    BoardDeletedError,
    StoreError,
    UnknownBoardError,
)
from blackboard.stores.base import (
    DEFAULT_OUTAGE_TIMEOUT,
    FORMAT_VERSION,
    Commit,
    Page,
    Store,
    StoredBoard,
    check_format,
    now_us,
)
from blackboard.stores.outage import persist
from blackboard.stores.sqlite_connection import SqliteConnection
from blackboard.tasks import complete

_MAGIC = b"SQLite format 3\0"

_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS blackboard_format (version INTEGER NOT NULL);
INSERT INTO blackboard_format
    SELECT {FORMAT_VERSION} WHERE NOT EXISTS (SELECT 1 FROM blackboard_format);
CREATE TABLE IF NOT EXISTS blackboard_logs (
    log INTEGER PRIMARY KEY,
    incarnation INTEGER NOT NULL UNIQUE,
    board_id TEXT UNIQUE,
    is_open INTEGER NOT NULL DEFAULT 1,
    reserved_for BLOB,
    reserved_since_us INTEGER NOT NULL DEFAULT 0,
    reserved_until_us INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS blackboard_open_logs ON blackboard_logs (board_id) WHERE is_open;
CREATE TABLE IF NOT EXISTS blackboard_commits (
    log INTEGER NOT NULL,
    first_sequence INTEGER NOT NULL,
    last_sequence INTEGER NOT NULL,
    id BLOB NOT NULL,
    digest BLOB NOT NULL,
    at_us INTEGER NOT NULL,
    is_open INTEGER NOT NULL,
    due_us INTEGER,
    size INTEGER NOT NULL,
    events TEXT NOT NULL,
    UNIQUE (log, last_sequence)
);
CREATE TRIGGER IF NOT EXISTS blackboard_appended AFTER INSERT ON blackboard_commits BEGIN
    UPDATE blackboard_logs SET is_open = new.is_open, reserved_for = NULL
    WHERE log = new.log AND (is_open != new.is_open OR reserved_for IS NOT NULL);
END;
CREATE TRIGGER IF NOT EXISTS blackboard_deleted AFTER DELETE ON blackboard_logs BEGIN
    DELETE FROM blackboard_commits WHERE log = old.log;
END;
COMMIT;
"""

_HEAD = "coalesce((SELECT max(last_sequence) FROM blackboard_commits WHERE log = l.log), 0)"

_APPEND = f"""
INSERT INTO blackboard_commits
SELECT log, ?2, ?3, ?4, ?5, ?6, ?7, ?8, length(?9), CAST(?9 AS TEXT) FROM blackboard_logs AS l
WHERE incarnation = ?1 AND {_HEAD} = ?2 - 1
    AND (reserved_for IS NULL OR reserved_for = ?4 OR reserved_until_us <= ?10)
"""

_SURVEY = f"""
SELECT {_HEAD}, (
    SELECT min(last_sequence) FROM blackboard_commits WHERE log = l.log AND last_sequence >= ?2
), (
    SELECT total(size) FROM blackboard_commits
    WHERE log = l.log AND last_sequence BETWEEN ?2 AND ?3
) FROM blackboard_logs AS l WHERE incarnation = ?1
"""

_READ = """
SELECT first_sequence, last_sequence, id, digest, at_us, c.is_open, due_us, CAST(events AS BLOB)
FROM blackboard_logs AS l JOIN blackboard_commits AS c USING (log)
WHERE incarnation = ? AND last_sequence BETWEEN ? AND ? ORDER BY last_sequence
"""

_LIST = f"""
SELECT board_id, incarnation, last_sequence, at_us, c.is_open, due_us
FROM blackboard_logs AS l CROSS JOIN blackboard_commits AS c
WHERE c.log = l.log AND c.last_sequence = {_HEAD} AND board_id > ? {{}} ORDER BY board_id LIMIT ?
"""


class SqliteStore(Store):
    """A SQLite file in WAL mode with full sync: an answered write survives a power cut."""

    poll_interval = 0.02

    def __init__(
        self, path: str | os.PathLike[str], *, outage_timeout: Duration = DEFAULT_OUTAGE_TIMEOUT
    ) -> None:
        super().__init__(outage_timeout=outage_timeout)
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path must be a string or a Path, not {type(path).__name__}")
        if os.fspath(path) in ("", ":memory:"):
            raise ArgumentError("a SQLite store needs a file; InMemoryStore() (memory:) has none")
        if "\0" in os.fspath(path):
            raise ArgumentError(f"the path {path!r} holds a NUL character")
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises)
        # Reads have a connection of their own, so that they never wait behind a sync.
        self._writer = SqliteConnection(self.path)
        self._reader = SqliteConnection(self.path)
        self._data_version: int | None = None
        self._in_wal = False

    def __repr__(self) -> str:
        return f"SqliteStore({str(self.path)!r})"

    async def connect(self, *, create: bool) -> None:
        self._check_path(create)
        self._data_version = None
        self._in_wal = False
        await complete(self._writer.open(create=create))
        await persist(self, self._prepare, create)
        await complete(self._reader.open(create=False))

    async def disconnect(self) -> None:
        await self._reader.close()
        await self._writer.close()

    async def begin(self, incarnation: int) -> None:
        await self._change(
            "INSERT OR IGNORE INTO blackboard_logs (incarnation) VALUES (?)", (incarnation,)
        )

    async def publish(self, board_id: str, incarnation: int) -> bool:
        statement = "UPDATE OR IGNORE blackboard_logs SET board_id = ? WHERE incarnation = ?"
        return await self._change(statement, (board_id, incarnation)) == 1

    async def find(self, board_id: str) -> int | None:
        statement = "SELECT incarnation FROM blackboard_logs WHERE board_id = ?"
        rows = await self._reader.query(statement, (board_id,))
        return rows[0][0] if rows else None

    async def append(self, incarnation: int, commit: Commit) -> bool:
        parameters = (incarnation, *msgspec.structs.astuple(commit), now_us())
        return await self._change(_APPEND, parameters) == 1

    async def read(
        self, incarnation: int, from_sequence: int, max_events: int, max_bytes: int
    ) -> Page:
        span = max_events - 1
        while True:
            through = from_sequence + span
            survey = await self._reader.query(_SURVEY, (incarnation, from_sequence, through))
            if not survey:
                raise BoardDeletedError
            head, first_end, size = survey[0]
            if first_end is None:
                return Page([], head)
            if size <= max_bytes or through <= first_end:
                break
            span = int(min(span, head - from_sequence) * 0.9 * max_bytes / size)
        through = max(first_end, min(through, head))
        rows = await self._reader.query(_READ, (incarnation, from_sequence, through))
        if not rows:
            raise BoardDeletedError
        commits = [
            Commit(first, last, commit_id, digest, at_us, is_open == 1, due_us, events)
            for first, last, commit_id, digest, at_us, is_open, due_us, events in rows
        ]
        return Page(commits, head)

    async def heads(self, incarnations: Collection[int]) -> dict[int, int]:
        rows = await self._reader.query(
            f"SELECT incarnation, {_HEAD} FROM blackboard_logs AS l "
            "WHERE incarnation IN (SELECT value FROM json_each(?))",
            (msgspec.json.encode(list(incarnations)).decode(),),
        )
        return dict(rows)

    async def changed_heads(self, incarnations: Collection[int]) -> dict[int, int] | None:
        [(version,)] = await self._reader.query("PRAGMA data_version")
        # A log that came to be watched since `incarnations` was listed has not been looked at.
        seen = hash((version, *incarnations))
        if seen == self._data_version:
            return None
        heads = await self.heads(incarnations)
        self._data_version = seen
        return heads

    async def list_boards(
        self, *, after: str = "", limit: int = 1000, due_by_us: int | None = None
    ) -> list[StoredBoard]:
        if due_by_us is None:
            rows = await self._reader.query(_LIST.format(""), (after, limit))
        else:
            statement = _LIST.format("AND l.is_open AND due_us <= ?")
            rows = await self._reader.query(statement, (after, due_by_us, limit))
        return [StoredBoard(row[0], row[1], row[2], row[3], bool(row[4]), row[5]) for row in rows]

    async def delete(self, incarnation: int) -> None:
        statement = "DELETE FROM blackboard_logs WHERE incarnation = ?"
        await self._change(statement, (incarnation,))

    async def reserve(
        self, incarnation: int, commit_id: bytes, waited: float, duration: float
    ) -> None:
        now = now_us()
        await self._change(
            "UPDATE blackboard_logs "
            "SET reserved_for = ?2, reserved_since_us = ?3, reserved_until_us = ?4 "
            "WHERE incarnation = ?1 AND (reserved_for IS NULL OR reserved_for = ?2 "
            "OR reserved_until_us <= ?5 OR reserved_since_us > ?3)",
            (incarnation, commit_id, now - int(waited * 1e6), now + int(duration * 1e6), now),
        )

    async def _change(self, statement: str, parameters: Sequence[Any]) -> int:
        if not self._in_wal:
            # A backup may come back in another mode. Merely reading it leaves it so.
            await self._writer.query("PRAGMA journal_mode = WAL")
            self._in_wal = True
        return await self._writer.change(statement, parameters)

    def _check_path(self, create: bool) -> None:
        try:
            if self.path.is_dir():
                raise StoreError(f"{self.path} is a folder; name a file in it")
            if self.path.exists():
                # SQLite takes a file of one byte for an empty database and would overwrite it.
                # Opening the file to look would drop the locks that this process holds on it.
                if 0 < self.path.stat().st_size <= len(_MAGIC):
                    raise StoreError(
                        f"{self.path} is not a SQLite database, and was left untouched; "
                        "choose another path"
                    )
            elif not self.path.parent.is_dir():
                raise StoreError(
                    f"the folder {self.path.parent} does not exist; create it, or choose another "
                    f"place for {self.path.name}"
                )
            elif not create:
                raise UnknownBoardError(f"there is no database at {self.path}")
        except (OSError, ValueError) as error:
            raise StoreError(f"cannot use {str(self.path)!r}: {error}") from error

    async def _prepare(self, create: bool) -> None:
        writer = self._writer
        stamped = await writer.query("SELECT 1 FROM sqlite_master WHERE name = 'blackboard_format'")
        if not stamped:
            if not create:
                raise UnknownBoardError(f"{self.path} holds no boards")
            if await writer.query("PRAGMA encoding") != [("UTF-8",)]:
                raise StoreError(f"{self.path} is a UTF-16 database; boards need one in UTF-8")
            await writer.query("PRAGMA journal_mode = WAL")
            await writer.script(_TABLES)
        [(version,)] = await writer.query("SELECT max(version) FROM blackboard_format")
        check_format(version or FORMAT_VERSION, str(self.path))
        await writer.query("PRAGMA synchronous = FULL")
        # On macOS a plain fsync leaves the data in the drive's cache.
        await writer.query("PRAGMA fullfsync = ON")
