"""The ceiling: the same workloads as a group-commit loop on the bare driver, checking nothing."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from benchmarks.drivers import Table, scratch_table
from benchmarks.measures import Sample, content, gaps, require, sample, time_writers

BATCH_WHEN_FILLING = 64


class Entry(msgspec.Struct):
    sequence: int
    level: str
    writer: str
    content: Any


class Loop:
    """Takes whatever is waiting, appends it as one row, and answers."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._head = 0
        self._waiting: list[tuple[Any, asyncio.Future[None]]] = []
        self._work = asyncio.Event()

    def write(self, value: Any) -> "asyncio.Future[None]":
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((value, answer))
        self._work.set()
        return answer

    async def run(self) -> None:
        while await self._work.wait():
            self._work.clear()
            batch, self._waiting = self._waiting, []
            entries = [
                Entry(sequence, "notes", "writer", value)
                for sequence, (value, _) in enumerate(batch, self._head + 1)
            ]
            self._head += len(batch)
            await self._table.append(self._head, msgspec.json.encode(entries))
            for _, answer in batch:
                answer.set_result(None)


@asynccontextmanager
async def running_loop(url: str) -> AsyncIterator[tuple[Loop, Table]]:
    async with scratch_table(url) as table, asyncio.TaskGroup() as tasks:
        loop = Loop(table)
        task = tasks.create_task(loop.run())
        yield loop, table
        task.cancel()


async def read_back(table: Table) -> list[Entry]:
    decode = msgspec.json.Decoder(list[Entry]).decode
    return [entry for row in await table.rows() for entry in decode(row)]


async def writes(url: str, seconds: float, writers: int) -> Sample:
    async with running_loop(url) as (loop, table):
        result, count = await time_writers(loop.write, writers, seconds)
        require(len(await read_back(table)), count, "writes")
    return result


async def turns(url: str, seconds: float) -> Sample:
    moments = [time.perf_counter()]
    async with running_loop(url) as (loop, table):

        async def turn() -> None:
            await loop.write(content(len(moments)))
            moments.append(time.perf_counter())

        while moments[-1] < moments[0] + seconds:
            await asyncio.create_task(turn())
        require(len(await read_back(table)), len(moments) - 1, "turns")
    return sample(len(moments) - 1, moments[-1] - moments[0], gaps(moments))


async def opening(url: str, count: int) -> Sample:
    async with running_loop(url) as (loop, table):
        for first in range(0, count, BATCH_WHEN_FILLING):
            numbers = range(first, min(first + BATCH_WHEN_FILLING, count))
            await asyncio.gather(*(loop.write(content(number)) for number in numbers))
        started = time.perf_counter()
        entries = await read_back(table)
        seconds = time.perf_counter() - started
    require(len(entries), count, "opening")
    return sample(count, seconds)
