"""Which watched logs may have changed, found without looking at each."""

import time
from collections.abc import Collection
from itertools import cycle, islice
from typing import NamedTuple

from blackboard.stores.sqlite.file import SqliteFile

SPOT_CHECKS = 8
OWN_CHANGES_SECONDS = 0.5
"""How often to look for what this store has itself changed. Most of that has been announced."""

# New rows get higher row ids for as long as the highest row stays, so each mark names that row.
_MARK = """
SELECT (SELECT data_version FROM pragma_data_version),
    (SELECT schema_version FROM pragma_schema_version),
    (SELECT count(*) FROM blackboard_logs),
    coalesce((SELECT max(log) FROM blackboard_logs), 0),
    (SELECT incarnation FROM blackboard_logs ORDER BY log DESC LIMIT 1),
    coalesce((SELECT max(rowid) FROM blackboard_commits), 0),
    (SELECT id FROM blackboard_commits ORDER BY rowid DESC LIMIT 1),
    (SELECT count(*) FROM blackboard_logs WHERE log > :log),
    (SELECT incarnation FROM blackboard_logs WHERE log = :log),
    (SELECT id FROM blackboard_commits WHERE rowid = :row)
"""

_APPENDED = """
SELECT incarnation FROM blackboard_logs
WHERE log IN (SELECT log FROM blackboard_commits NOT INDEXED WHERE rowid > ?)
"""


class _Mark(NamedTuple):
    data_version: int = -1
    schema_version: int = -1
    logs: int = 0
    last_log: int = 0
    last_incarnation: int | None = None
    last_row: int = 0
    last_commit: bytes | None = None


class Poll:
    """Follows the rows that are added. After any other change, every watched log is suspect."""

    def __init__(self, file: SqliteFile) -> None:
        self._file = file
        self._openings = -1
        self._mark = _Mark()
        self._watched: frozenset[int] = frozenset()
        self._rota = cycle(self._watched)
        self._others: object = None
        self._look_at = 0.0

    def hurry(self) -> None:
        """This store has made a change that nobody announces."""
        self._look_at = 0.0

    def forget(self) -> None:
        """What was last found has reached nobody."""
        self._watched = frozenset()
        self.hurry()

    async def suspects(self, incarnations: Collection[int]) -> Collection[int]:
        watched = frozenset(incarnations)
        suspects: set[int] = set()
        if watched is not self._watched:
            suspects.update(watched - self._watched)
            self._watched, self._rota = watched, cycle(watched)
        # A connection's own commits leave its version as it is.
        others = await self._file.query("PRAGMA data_version", as_writer=True), self._file.openings
        if others == self._others and time.monotonic() < self._look_at:
            return suspects
        self._others, self._look_at = others, time.monotonic() + OWN_CHANGES_SECONDS
        version = await self._file.query("PRAGMA data_version")
        openings, before = self._file.openings, self._mark
        if openings == self._openings and version in ([], [(before.data_version,)]):
            return suspects
        appended = await self._appended_since(before)
        trusted = self._openings == self._file.openings
        self._openings = openings
        if appended is None or not trusted:
            return watched
        # Rows removed by hand while others were added leave no other trace.
        return suspects.union(watched.intersection(appended), islice(self._rota, SPOT_CHECKS))

    async def _appended_since(self, before: _Mark) -> list[int] | None:
        rows = await self._file.query(_MARK, {"log": before.last_log, "row": before.last_row})
        if not rows:
            return None
        *fields, new_logs, incarnation, commit = rows[0]
        now = self._mark = _Mark(*fields)
        only_grew = (
            # Restoring with SQLite's own backup moves the schema's version, as VACUUM does.
            now.schema_version == before.schema_version
            and now.logs == before.logs + new_logs
            and (incarnation, commit) == (before.last_incarnation, before.last_commit)
            and (new_logs or now.last_row > before.last_row)
        )
        if not only_grew:
            return None
        return [row[0] for row in await self._file.query(_APPENDED, (before.last_row,))]
