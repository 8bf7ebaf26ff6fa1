"""The release stops at items, steps and cost limits, and shares a board that only struggled."""

import asyncio
from contextlib import AsyncExitStack
from datetime import timedelta

import pytest

from blackboard import AgentFailedError, RetryLater, RunLimits, Write, events, replay
from blackboard.testing import ManualClock
from tests.control.scene import attach, contents, create, echo, listener, logged, signal, soon

OLD_WRITER = """
import asyncio, sys
from blackboard import *

async def main():
    try:
        async with attach_model(board_id="b", store=open_store(sys.argv[1])) as model:
            print(type(await model.control.write("findings", "old", writer="old")).__name__)
    except BlackboardError as error:
        print(type(error).__name__)

asyncio.run(main())
"""


async def idle(board, given):
    pass


async def stepping(board, note):
    await board.step("ask", lambda: asyncio.sleep(0))


async def postponing(board, note):
    raise RetryLater(60)


USES = {
    "each": ({"each": idle}, None),
    "dead_letter": ({"run": idle, "dead_letter": "findings"}, None),
    "step": ({"run": stepping}, None),
    "RetryLater": ({"run": postponing}, None),
    "max_cost": ({"run": idle}, RunLimits(max_cost=1)),
}


@pytest.mark.parametrize("use", USES)
async def test_the_release_stops_at_a_board_that_uses(release, store, clock, use):
    options, limits = USES[use]
    async with create(store, clock, listener(**options), limits=limits) as model:
        await signal(model)
        await clock.advance(1)
    assert release.run(OLD_WRITER, store.path).strip() == "DamagedLogError"
    assert contents(await replay(store, "b")) == []


async def test_the_release_shares_a_board_whose_range_was_halved(release, store):
    async with create(store) as model:
        for _ in range(3):
            await model.control.commit([Write("signals", "x" * 1_000_000)] * 3, writer="w")
        await model.control.register_agent(listener(run=echo, retries=0))
        await model.control.drain(30)
    assert await logged(store, events.TurnReleased)
    assert release.run(OLD_WRITER, store.path).strip() == "Written"
    assert (await replay(store, "b")).count("findings") == 10


async def test_the_release_shares_a_board_whose_agent_gave_up_for_lost_turns(release, store):
    async def never(board, note):
        await asyncio.Event().wait()

    start = ManualClock().now()
    # A process whose clock stands still renews nothing, and is as good as dead.
    async with AsyncExitStack() as dead:
        await signal(await dead.enter_async_context(create(store, ManualClock(start))))
        for life in range(6):
            clock = ManualClock(start + timedelta(minutes=life))
            model = await dead.enter_async_context(attach(store, clock, listener(run=never)))
            await clock.advance(0)
        with pytest.raises(AgentFailedError, match="lost with its process 5 times"):
            await soon(model.control.drain())
    assert release.run(OLD_WRITER, store.path).strip() == "Written"
