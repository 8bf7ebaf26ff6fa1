"""python -m benchmarks.scale: whether ten times the size costs more, and how big the file gets."""

import asyncio
import itertools
import statistics
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import scratch_folder
from benchmarks.measures import CONTENT_BYTES, content, require, time_writers
from benchmarks.ours import answering_pair, fill, scratch_board
from blackboard import Agent, Level, Model, SqliteStore, Write, create_model

SECONDS = 0.4
ROUNDS = 7
GROUP = 1_000
SIZES = {"events": 1_000_000, "agents": 1_000, "idempotency keys": 10_000}
REGIONS = [Level(name) for name in ("notes", "ping", "pong", "unused")]


@asynccontextmanager
async def grown_board(url: str, what: str, size: int) -> AsyncIterator[Model]:
    idle = [Agent(f"idle-{n}", subscribes_to=["unused"]) for n in range(size * (what == "agents"))]
    agents = [Agent("listener", subscribes_to=["notes"]), *idle]
    async with (
        scratch_board(url) as (store, board_id),
        create_model(board_id=board_id, store=store, regions=REGIONS, agents=agents) as model,
    ):
        if what == "events":
            for _ in range(size // GROUP):
                group = [Write("notes", content(number)) for number in range(GROUP)]
                await model.control.commit(group, writer="filler")
        elif what == "idempotency keys":
            write = partial(model.control.write, "notes", writer="writer")
            await asyncio.gather(*(write(content(n), idempotency_key=f"{n}") for n in range(size)))
        yield model


async def rates(model: Model) -> tuple[float, float]:
    """Writes a second by 64 writers, and then turns a second."""
    control = model.control
    result, _ = await time_writers(partial(control.write, "notes", writer="writer"), 64, SECONDS)
    moments: list[float] = []
    for agent in answering_pair(SECONDS, moments):
        await control.register_agent(agent)
    await control.ack(model.reader.sequence, agent="listener")
    await control.write("ping", content(0), writer="starter")
    await control.drain()
    return result.rate, (len(moments) - 1) / (moments[-1] - moments[0])


async def growth(urls: tuple[str, str], what: str, size: int) -> str:
    async with (
        grown_board(urls[0], what, size // 10) as small,
        grown_board(urls[1], what, size) as large,
    ):
        runs = [(await rates(small), await rates(large)) for _ in range(ROUNDS)]
    write, turn = (statistics.median(a[index] / b[index] for a, b in runs) for index in (0, 1))
    return f"{size:,} {what} against a tenth: a write costs {write:.2f}x, a turn {turn:.2f}x"


async def file_size(path: Path, writers: int, count: int) -> str:
    async with create_model(board_id="b", store=SqliteStore(path), regions=REGIONS) as model:
        await fill(model, count, writers=writers)
        require(model.reader.count("notes"), count, "writes")
    ratio = path.stat().st_size / (count * CONTENT_BYTES)
    return f"{count:,} writes by {writers}: the file is {ratio:.2f}x their content"


def main() -> None:
    with scratch_folder() as folder:
        files = (str(Path(folder, f"{number}.sqlite3")) for number in itertools.count())
        for what, size in SIZES.items():
            print("Memory:", asyncio.run(growth(("memory:", "memory:"), what, size)))
            print("SQLite:", asyncio.run(growth((next(files), next(files)), what, size)))
        for writers, count in (64, 100_000), (1, 10_000):
            print("SQLite:", asyncio.run(file_size(Path(next(files)), writers, count)))


if __name__ == "__main__":
    main()
