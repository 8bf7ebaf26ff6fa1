"""The release stops at versions, renaming, retiring and labels, and at nothing else of a deploy."""

import pytest

from blackboard import Level, replay
from tests.control.scene import attach, contents, create, echo, listener, signal
from tests.control.test_deploys import New, Old, typed
from tests.release.test_work import OLD_WRITER

STOPS = {
    "version": ([], {"version": 1}),
    "formerly": ([listener("new", formerly="a")], {}),
    "retired": ([], {"retired": ["a"]}),
    "labels": ([], {"labels": lambda _: {"team": "x"}}),
}
OLD_AGENT = """
import asyncio, sys
from dataclasses import dataclass
from blackboard import *

@dataclass
class Old:
    text: str

async def echo(board, note):
    return [Write("findings", change.content) for change in await board.changes(note)]

async def main():
    async with attach_model(
        board_id="b",
        store=open_store(sys.argv[1]),
        regions=[Level("signals", schema=Old)],
        agents=[Agent("late", run=echo, subscribes_to=["signals"])],
    ) as model:
        assert await model.control.write("signals", {"text": "release"}, writer="old")
        await model.control.drain(10)

asyncio.run(main())
"""


@pytest.mark.parametrize("use", STOPS)
async def test_the_release_stops_at_a_board_that_uses(release, store, use):
    agents, options = STOPS[use]
    async with create(store, None, listener()), attach(store, None, *agents, **options):
        pass
    assert release.run(OLD_WRITER, store.path).strip() == "DamagedLogError"
    assert contents(await replay(store, "b")) == []


async def test_the_release_shares_a_board_with_a_changed_schema_and_a_late_agent(release, store):
    async with create(store, regions=typed(Old)) as model:
        await signal(model, {"text": "before"})
    late = listener("late", run=echo, start="now")
    regions = [Level("signals", schema=New)]
    async with attach(store, None, late, regions=regions):
        pass
    release.run(OLD_AGENT, store.path)
    async with attach(store, None, late, regions=regions) as model:
        assert await signal(model, {"text": "after"})
        await model.control.drain(5)
    assert [each["text"] for each in contents(model.reader)] == ["release", "after"]
