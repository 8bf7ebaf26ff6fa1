"""A scratch table of rows on each driver, as durable as the store that uses that driver."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

import aiosqlite


class Table(Protocol):
    async def append(self, head: int, row: bytes) -> None: ...

    async def rows(self) -> list[bytes]: ...


def scratch_table(url: str) -> AbstractAsyncContextManager[Table]:
    return _memory() if url == "memory:" else _sqlite(url)


@asynccontextmanager
async def _memory() -> AsyncIterator[Table]:
    kept: list[bytes] = []

    class MemoryTable:
        async def append(self, head: int, row: bytes) -> None:
            kept.append(row)

        async def rows(self) -> list[bytes]:
            return kept

    yield MemoryTable()


@asynccontextmanager
async def _sqlite(path: str) -> AsyncIterator[Table]:
    async with aiosqlite.connect(path, isolation_level=None) as connection:
        await connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "CREATE TABLE bare (head INTEGER PRIMARY KEY, events BLOB)"
        )

        class SqliteTable:
            async def append(self, head: int, row: bytes) -> None:
                await connection.execute("INSERT INTO bare VALUES (?, ?)", (head, row))

            async def rows(self) -> list[bytes]:
                found = await connection.execute_fetchall("SELECT events FROM bare ORDER BY head")
                return [row[0] for row in found]

        yield SqliteTable()
