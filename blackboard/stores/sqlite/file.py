"""Statements on whichever database is at a path now."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from blackboard._support.tasks import run_to_end
from blackboard.core.errors import StoreError, StoreUnavailableError, UnknownBoardError
from blackboard.stores.sqlite.connection import Parameters, SqliteConnection
from blackboard.stores.sqlite.opening import Opening
from blackboard.stores.sqlite.paths import check_path, is_anothers, may_write, status

T = TypeVar("T")

MOST_READ_ATTEMPTS = 3
# Files can change on a statement's way to its thread, so it is the check after a write that
# vouches for it. One made about that long ago also does for the check before the next.
FRESH_SECONDS = 0.00025

logger = logging.getLogger("blackboard")


class SqliteFile:
    """Opens the path again when its files are replaced. While none is there, it has no rows."""

    def __init__(
        self, path: Path, prepare: Callable[[SqliteConnection, bool], Awaitable[None]]
    ) -> None:
        self.openings = 0
        """Changes whenever the connections do."""
        self._path = path
        self._prepare = prepare
        self._opening: Opening | None = None
        self._reopening: asyncio.Lock | None = None
        self._has_written = False
        self._fresh_until = 0.0

    async def open(self, create: bool) -> None:
        self._reopening = asyncio.Lock()
        self._has_written = False
        check_path(self._path, create)
        await run_to_end(self._open(create))

    async def close(self) -> None:
        reopening, self._reopening = self._reopening, None
        if reopening is not None:
            async with reopening:
                await self._let_go()

    async def query(
        self, statement: str, parameters: Parameters = (), *, as_writer: bool = False
    ) -> list[Any]:
        opening = self._opening
        for _ in range(MOST_READ_ATTEMPTS):
            opening = opening or await self._reopen()
            if opening is None:
                return []
            try:
                connection = opening.writer if as_writer else opening.reader
                rows = await connection.query(statement, parameters)
            except StoreError:
                if opening.is_current():
                    raise
            else:
                if opening.is_current():
                    return rows
            opening = None
        raise StoreUnavailableError(f"{self._path} keeps being replaced while it is read")

    def change(self, statement: str, parameters: Parameters = ()) -> Awaitable[int | None]:
        """How many rows changed in the file at the path, or None if there is no such file."""
        return self.write(methodcaller("change", statement, parameters))

    async def write(self, work: Callable[[SqliteConnection], Awaitable[T]]) -> T | None:
        self._has_written = True
        opening = self._opening
        is_fresh = time.perf_counter() < self._fresh_until
        self._fresh_until = 0.0
        if opening is None or not (is_fresh or self._will_do(opening)):
            opening = await self._reopen()
        if opening is None:
            return None
        try:
            result = await work(opening.writer)
        except StoreError:
            if opening.is_current():
                raise
        else:
            if opening.is_current():
                self._fresh_until = time.perf_counter() + FRESH_SECONDS
                return result
        raise StoreUnavailableError(
            f"{self._path} or its WAL was replaced during a write", may_have_landed=True
        )

    async def cache(self, change: Callable[[SqliteConnection], Awaitable[object]]) -> None:
        """Write what may be lost, unless the file is a backup or another's, and only being read."""
        opening = self._opening
        if opening is None or not (opening.writable and opening.in_wal and opening.is_current()):
            raise StoreError(f"{self._path} is open only for reading")
        await change(opening.writer)

    def _will_do(self, opening: Opening) -> bool:
        fit = not self._has_written or (opening.writable and opening.in_wal)
        return fit and opening.is_current()

    async def _reopen(self) -> Opening | None:
        reopening = self._reopening
        if reopening is not None:
            async with reopening:
                if self._reopening is reopening:
                    if self._opening is None or not self._will_do(self._opening):
                        await run_to_end(self._open_again())
                    return self._opening
        raise StoreError(f"the store at {self._path} is not open; use it in `async with`")

    async def _open_again(self) -> None:
        if self._has_written and status(self._path) and not may_write(self._path):
            self._has_written = False
            raise StoreError(
                f"cannot write to {self._path}; the file and its folder must be readable and "
                "writable"
            )
        if self._opening and self._opening.writable and self._opening.in_wal:
            logger.warning("%s or its WAL was moved, removed or replaced while in use", self._path)
        await self._let_go()
        try:
            if self._path.exists():
                check_path(self._path, create=False)
                await self._open(create=False)
        except UnknownBoardError:
            return
        except OSError as error:
            raise StoreError(f"cannot use {self._path}: {error}") from error

    async def _open(self, create: bool) -> None:
        path = self._path
        writable = status(path) is None or (
            may_write(path) and (create or self._has_written or not is_anothers(path))
        )
        opening = Opening(path, writable=writable)
        try:
            await opening.open(create=create)
            await self._prepare(opening.writer, create)
            if self._has_written:
                # A backup may come back in another mode. Merely reading it leaves it so.
                await opening.writer.query("PRAGMA journal_mode = WAL")
                await opening.writer.query("PRAGMA schema_version")
            await opening.finish_opening()
        except BaseException:
            await opening.close()
            raise
        self._opening = opening
        self.openings += 1

    async def _let_go(self) -> None:
        opening, self._opening, self._fresh_until = self._opening, None, 0.0
        if opening is not None:
            self.openings += 1
            await opening.close()
