"""python -m benchmarks.deployment: what it costs to share boards between processes."""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import scratch_folder
from benchmarks.measures import require, time_writers
from benchmarks.ours import scratch_board
from benchmarks.servers import throwaway_servers
from blackboard import (
    Agent,
    Host,
    Level,
    Rules,
    RunLimits,
    attach_model,
    create_model,
    open_store,
    replay,
)

WAKES = 200
IDLE_BOARDS = 1_000
IDLE_SECONDS = 5.0
WRITERS_PER_PROCESS = 16
WRITING_SECONDS = 2.0
START_UP_SECONDS = 1.5
ROUNDS = 3


def _run(work: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> Any:
    return asyncio.run(work(*arguments))


async def in_processes(work: Callable[..., Any], jobs: list[tuple[Any, ...]]) -> list[Any]:
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        return await asyncio.gather(*(loop.run_in_executor(pool, _run, work, *job) for job in jobs))


async def listen(url: str, board_id: str) -> list[float]:
    delays: list[float] = []

    def woken(note: Any) -> None:
        [write] = model.reader.read_level("sent", note.to_sequence)
        delays.append(time.monotonic() - write.content)

    async with attach_model(board_id=board_id, store=open_store(url)) as model:
        await model.control.register_agent(Agent("listener", notify=woken, subscribes_to=["sent"]))
        await model.control.write("ready", True, writer="listener")
        await model.control.wait_closed()
    return delays


async def write_to_wake(url: str) -> str:
    """From calling `write` in one process to an agent's `notify` in another."""
    async with (
        scratch_board(url) as (store, board_id),
        create_model(
            board_id=board_id,
            store=store,
            regions=[Level("sent"), Level("ready")],
            agents=[Agent("sender", subscribes_to=["ready"])],
        ) as model,
    ):
        listening = asyncio.create_task(in_processes(listen, [(url, board_id)]))
        await model.control.as_agent("sender").next_notification()
        for _ in range(WAKES):
            await model.control.write("sent", time.monotonic(), writer="sender")
            await asyncio.sleep(random.uniform(0.03, 0.05))
        await model.control.abort("measured")
        [delays] = await listening
    percentiles = statistics.quantiles(delays, n=100)
    return f"p50 {percentiles[49] * 1e3:.1f} ms, p99 {percentiles[98] * 1e3:.1f} ms"


def open_files() -> int | str:
    listing = Path("/dev/fd")
    return len(list(listing.iterdir())) if listing.is_dir() else "?"


async def idle_boards(url: str) -> str:
    prefix = f"benchmark-{random.getrandbits(64):x}"
    names = [f"{prefix}-{number}" for number in range(IDLE_BOARDS)]
    async with Host(open_store(url), rules=Rules([Level("notes")]), keep_idle=3600) as host:
        files = []
        for name in names:
            await host.create(name, limits=RunLimits(idle=3600))
            if name in (names[9], names[-1]):
                await asyncio.sleep(1)
                files.append(open_files())
        before = time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        share = (time.process_time() - before) / IDLE_SECONDS
        for name in names:
            await host.delete(name)
    return f"{share:.1%} of a core; {files[0]} open files with 10 boards, {files[1]} with all"


async def write_flat_out(url: str, board_id: str, start_at: float) -> tuple[float, int]:
    async with attach_model(board_id=board_id, store=open_store(url)) as model:
        await asyncio.sleep(start_at - time.monotonic())
        write = partial(model.control.write, "notes", writer="writer")
        result, count = await time_writers(write, WRITERS_PER_PROCESS, WRITING_SECONDS)
    return result.rate, count


async def throughput(url: str, processes: int, boards: int) -> float:
    async with AsyncExitStack() as stack:
        made = [await stack.enter_async_context(scratch_board(url)) for _ in range(boards)]
        for store, board_id in made:
            async with create_model(board_id=board_id, store=store, regions=[Level("notes")]):
                pass
        start_at = time.monotonic() + START_UP_SECONDS
        jobs = [(url, made[number % boards][1], start_at) for number in range(processes)]
        results = await in_processes(write_flat_out, jobs)
        found = [(await replay(store, board_id)).count("notes") for store, board_id in made]
    require(sum(found), sum(count for _, count in results), "writes")
    return sum(rate for rate, _ in results)


def report(name: str, url: str) -> None:
    print(f"{name}\n  write to wake: {asyncio.run(write_to_wake(url))}")
    print(f"  {IDLE_BOARDS:,} idle boards: {asyncio.run(idle_boards(url))}")
    shapes = [(1, 1), (2, 1), (4, 1), (2, 2), (4, 4)]
    rounds = [[asyncio.run(throughput(url, *shape)) for shape in shapes] for _ in range(ROUNDS)]
    rates = [statistics.median(runs) for runs in zip(*rounds, strict=True)]
    for (processes, boards), rate in zip(shapes, rates, strict=True):
        print(f"  {processes} processes on {boards} boards: {rate:,.0f}/s, {rate / rates[0]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    parser.add_argument("--store", metavar="URL", help="measure this database instead")
    given = parser.parse_args().store
    with ExitStack() as stack:
        if given:
            stores = {repr(open_store(given)): given}
        else:
            folder = stack.enter_context(scratch_folder())
            stores = {"SQLite": str(Path(folder, "benchmark.sqlite3"))}
            stores |= stack.enter_context(throwaway_servers("PostgreSQL", "MongoDB"))
        for name, url in stores.items():
            report(name, url)


if __name__ == "__main__":
    main()
