import asyncio
import json
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from blackboard import DetachedError, RejectionCause, open_store
from tests.control.scene import attach, passes, soon
from tests.faults import FaultyStore
from tests.keys.boards import create, keys_of
from tests.keys.taker import VALUES


async def waiting(keys, clock, wait=60, **options):
    taking = asyncio.create_task(keys.take("k", wait, **options))
    await clock.advance(0)
    assert not taking.done()
    return taking


async def test_each_value_goes_to_one_waiting_taker_and_the_rest_time_out(keys, clock):
    takers = [await waiting(keys, clock) for _ in range(5)]
    for value in "ab":
        await keys.put("k", value)
        await clock.advance(29)
    assert sorted(taker.result().value for taker in takers if taker.done()) == ["a", "b"]
    await clock.advance(2)
    causes = [taker.result().cause for taker in takers if not taker.result()]
    assert causes == [RejectionCause.NO_VALUE] * 3


async def test_a_take_waits_out_a_lock_and_a_claim(keys, clock):
    await keys.put("k", 1)
    await keys.lock("k")
    token = await keys.claim("k", 10)
    taking = await waiting(keys, clock)
    await keys.unlock("k", token=token)
    await clock.advance(9)
    assert not taking.done()
    await clock.advance(1)
    assert taking.result().value == 1


async def test_a_holder_stops_waiting_when_its_claim_expires(keys, clock):
    taking = await waiting(keys, clock, token=await keys.claim("k", 10))
    await clock.advance(10)
    assert taking.result().cause is RejectionCause.STALE


async def test_a_waiting_take_leaves_the_store_alone(memory, keys, clock, monkeypatch):
    taking = await waiting(keys, clock, wait=3600)
    reads, read = [], memory.read
    monkeypatch.setattr(memory, "read", lambda *bounds: reads.append(bounds) or read(*bounds))
    await clock.advance(3599)
    assert (reads, taking.done()) == ([], False)
    # A take that polled would read the store each time, as this refused one does.
    await keys.take("k")
    assert len(reads) == 1
    await clock.advance(1)
    assert taking.result().cause is RejectionCause.NO_VALUE


async def test_a_take_gives_up_on_a_real_clock(memory):
    async with create(memory) as model:
        assert (await soon(keys_of(model).take("k", 0.01))).cause is RejectionCause.NO_VALUE


async def test_the_end_of_the_run_ends_the_wait(model, keys, clock):
    taking = await waiting(keys, clock)
    await model.control.abort("over")
    assert (await soon(taking)).cause is RejectionCause.RUN_CLOSED


async def test_leaving_the_block_ends_the_wait(memory, clock):
    async with create(memory, clock) as model:
        taking = await waiting(keys_of(model), clock)
    with pytest.raises(DetachedError):
        await soon(taking)


async def test_a_take_cancelled_while_it_waits_takes_nothing(keys, clock):
    (await waiting(keys, clock)).cancel()
    await keys.put("k", 1)
    await clock.advance(1)
    assert await keys.get("k") == 1


async def test_a_take_cancelled_in_its_commit_is_recovered_by_its_idempotency_key():
    store = FaultyStore()
    async with create(store, keys={"memory": {"k": 1}}) as model:
        keys = keys_of(model)
        store.hold()
        taking = asyncio.create_task(keys.take("k", idempotency_key="mine"))
        await store.holding()
        taking.cancel()
        await passes(3)
        store.let_go()
        assert (await keys.take("k")).cause is RejectionCause.NO_VALUE
        assert (await keys.take("k", idempotency_key="mine")).value == 1


async def test_a_taker_that_lost_the_race_to_another_process_gets_nothing():
    store = FaultyStore()
    async with create(store, keys={"memory": {"k": 1}}) as first, attach(store) as second:
        store.deaf = True
        assert (await keys_of(first).take("k")).value == 1
        assert (await keys_of(second).take("k")).cause is RejectionCause.NO_VALUE


async def test_of_many_takers_in_many_processes_exactly_one_gets_each_value(store_url):
    command = [sys.executable, "-m", "tests.keys.taker", store_url]
    options = {"stdout": PIPE, "cwd": Path(__file__).parents[2]}
    async with asyncio.timeout(60), create(open_store(store_url)) as model:
        processes = [await asyncio.create_subprocess_exec(*command, **options) for _ in range(3)]
        try:
            for process in processes:
                assert await process.stdout.readline() == b"ready\n"
            for number in range(VALUES):
                await keys_of(model).put(f"k{number}", number)
            for number in range(VALUES):
                assert await keys_of(model).take(f"receipt{number}", wait=30)
            await model.control.abort("over")
            reports = [json.loads((await process.communicate())[0]) for process in processes]
        finally:
            for process in processes:
                if process.returncode is None:
                    process.kill()
                    await process.communicate()
    assert sorted(value for report in reports for value in report) == list(range(VALUES))
