"""The workloads on aioblackboard, through its public API."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.measures import Sample, content, gaps, require, sample, time_writers
from blackboard import (
    Agent,
    AgentBoard,
    Level,
    Model,
    Notification,
    Store,
    Write,
    attach_model,
    create_model,
    open_store,
    replay,
)

WRITERS_FILLING = 64


@asynccontextmanager
async def scratch_board(url: str) -> AsyncIterator[tuple[Store, str]]:
    """An open store and a new board's id. The board is deleted afterwards."""
    board_id = f"benchmark-{uuid.uuid4()}"
    async with open_store(url) as store:
        try:
            yield store, board_id
        finally:
            if incarnation := await store.find(board_id):
                await store.delete(incarnation)


async def fill(model: Model, count: int, writers: int = WRITERS_FILLING) -> None:
    numbers = iter(range(count))

    async def writer() -> None:
        for number in numbers:
            await model.control.write("notes", content(number), writer="filler")

    await asyncio.gather(*(writer() for _ in range(writers)))


async def writes(url: str, seconds: float, writers: int) -> Sample:
    async with scratch_board(url) as (store, board_id):
        async with create_model(board_id=board_id, store=store, regions=[Level("notes")]) as model:
            write = partial(model.control.write, "notes", writer="writer")
            result, count = await time_writers(write, writers, seconds)
        require((await replay(store, board_id)).count("notes"), count, "writes")
    return result


def answering_pair(seconds: float, moments: list[float]) -> list[Agent]:
    """Two agents, each of which reads the other's write and answers it until time is up."""

    def answer_in(level: str) -> Any:
        async def answer(board: AgentBoard, note: Notification) -> list[Write]:
            changes = await board.changes(note)
            moments.append(time.perf_counter())
            if moments[-1] > moments[0] + seconds:
                return []
            return [Write(level, content(len(moments))) for _ in changes]

        return answer

    return [
        Agent("left", run=answer_in("pong"), subscribes_to=["ping"]),
        Agent("right", run=answer_in("ping"), subscribes_to=["pong"]),
    ]


async def turns(url: str, seconds: float) -> Sample:
    moments: list[float] = []
    async with scratch_board(url) as (store, board_id):
        async with create_model(
            board_id=board_id,
            store=store,
            regions=[Level("ping"), Level("pong")],
            agents=answering_pair(seconds, moments),
        ) as model:
            await model.control.write("ping", content(0), writer="starter")
            await model.control.drain()
        reader = await replay(store, board_id)
        require(reader.count("ping") + reader.count("pong"), len(moments), "turns")
    return sample(len(moments) - 1, moments[-1] - moments[0], gaps(moments))


async def opening(url: str, count: int) -> Sample:
    async with scratch_board(url) as (store, board_id):
        async with create_model(board_id=board_id, store=store, regions=[Level("notes")]) as model:
            await fill(model, count)
        del model
        started = time.perf_counter()
        async with attach_model(board_id=board_id, store=store) as model:
            seconds = time.perf_counter() - started
            require(model.reader.count("notes"), count, "opening")
    return sample(count, seconds)
