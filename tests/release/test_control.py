"""The release stops at filters, preconditions, groups, timers and retraction."""

import pytest

from blackboard import Retract, Schedule, Unschedule, Write, events, replay
from tests.control.scene import contents, create, listener, logged, signal
from tests.release.test_work import OLD_WRITER, idle

USES = {
    "where": ("where", {"where": {"signals": {"kind": 1}}}, lambda first: []),
    "when": ("when", {"when": lambda reader: False}, lambda first: []),
    "group": ("groups", {"group": "g"}, lambda first: []),
    "Schedule": ("timers", {}, lambda first: [Schedule("t", Write("signals", 1), after=60)]),
    "supported_by": ("retraction", {}, lambda first: [Write("signals", 1, [first])]),
    "Retract": ("retraction", {}, lambda first: [Retract("signals", first)]),
}


@pytest.mark.parametrize("use", USES)
async def test_the_release_stops_at_a_board_that_uses(release, store, use):
    feature, options, commands = USES[use]
    async with create(store, None, listener(run=idle, **options)) as model:
        await model.control.commit(commands((await signal(model)).sequence), writer="w")
    assert [each.name for each in await logged(store, events.FeatureRequired)] == [feature]
    assert release.run(OLD_WRITER, store.path).strip() == "DamagedLogError"
    assert contents(await replay(store, "b")) == []


async def test_the_release_shares_a_board_whose_new_commands_came_to_nothing(release, store):
    async with create(store, None, listener(run=idle, where={}, writes_to=[])) as model:
        first = (await signal(model)).sequence
        assert await model.control.as_agent("w").check([Retract("signals", first)]) is None
        assert not await model.control.commit([Retract("signals", first)], writer="a")
        assert await model.control.commit([Unschedule("none"), Write("signals", 2, [])], writer="w")
    assert release.run(OLD_WRITER, store.path).strip() == "Written"
