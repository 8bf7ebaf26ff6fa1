"""A scratch table of rows on each driver, as durable as the store that uses that driver."""

import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

import aiosqlite


class Table(Protocol):
    async def append(self, head: int, row: bytes) -> None: ...

    async def rows(self) -> list[bytes]: ...


def scratch_table(url: str) -> AbstractAsyncContextManager[Table]:
    if url.startswith("mongodb"):
        return _mongodb(url)
    if "://" in url:
        return _postgres(url)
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


@asynccontextmanager
async def _postgres(url: str) -> AsyncIterator[Table]:
    import asyncpg

    table = f"benchmark_{uuid.uuid4().hex}"
    connection = await asyncpg.connect(url)

    class PostgresTable:
        async def append(self, head: int, row: bytes) -> None:
            await connection.execute(f"INSERT INTO {table} VALUES ($1, $2)", head, row)

        async def rows(self) -> list[bytes]:
            found = await connection.fetch(f"SELECT events FROM {table} ORDER BY head")
            return [row[0] for row in found]

    try:
        await connection.execute(
            f"SET synchronous_commit = on; CREATE TABLE {table} (head bigint PRIMARY KEY, "
            f"events bytea); ALTER TABLE {table} ALTER events SET STORAGE EXTERNAL"
        )
        yield PostgresTable()
    finally:
        await connection.execute(f"DROP TABLE IF EXISTS {table}")
        await connection.close()


@asynccontextmanager
async def _mongodb(url: str) -> AsyncIterator[Table]:
    from pymongo import AsyncMongoClient

    client: Any
    async with AsyncMongoClient(url, w="majority", journal=True) as client:
        database = client.get_default_database("blackboard")
        collection = await database.create_collection(f"benchmark_{uuid.uuid4().hex}")

        class MongoTable:
            async def append(self, head: int, row: bytes) -> None:
                await collection.insert_one({"_id": head, "events": row})

            async def rows(self) -> list[bytes]:
                return [found["events"] async for found in collection.find().sort("_id")]

        try:
            yield MongoTable()
        finally:
            await collection.drop()
