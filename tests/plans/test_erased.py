"""A plan goes on after any of its writes is erased, or says why it cannot."""

import pytest

from blackboard import ArgumentError, InMemoryStore, Write, erase, find_text, fork, replay
from blackboard.events import KeyPut, PremiseSet
from blackboard.plans import Edge, Node, approve, read_plan, refuse
from tests.plans.scene import (
    BOARD,
    FINDER,
    WRITER,
    Held,
    Team,
    events_of,
    fact,
    find,
    finder_called,
    gated,
    plan_of,
    states,
    write_memo,
)


async def erase_last(store, region, key):
    puts = [e for e in await events_of(store) if type(e) is KeyPut]
    last = [e.sequence for e in puts if (e.region, e.key) == (region, key)][-1]
    assert await erase(store, BOARD, [last], reason="asked")


async def test_a_plan_at_its_gate_completes_whichever_write_of_its_own_is_erased():
    team = Team(store := InMemoryStore())
    await team.run(gated(), gate_timeout=0)
    await approve(store, BOARD, by="editor")
    for event in await events_of(store):
        if type(event) in (KeyPut, PremiseSet) and event.region != "plan":
            await fork(store, BOARD, BOARD, to_store=(copy := InMemoryStore()))
            await erase(copy, BOARD, [event.sequence], reason="asked")
            result = await (again := Team(copy)).run(gated(), gate_timeout=0)
            if event.region == "gates":
                assert result.nodes["writer"].state == "waiting"
                await approve(copy, BOARD, by="editor")
                result = await again.run(gated())
            assert (result.complete, again.calls) == (True, {"writer": 1})


async def leak(attempt):
    raise RuntimeError("nobody at Quince Lane")


async def test_a_running_plan_keeps_a_failure_but_not_its_erased_text(store):
    team = Team(store, other=leak, writer=(held := Held(write_memo)))
    run = team.start(plan_of(FINDER, WRITER, finder_called("other")))
    await team.until("other", "failed")
    await erase(store, BOARD, await find_text(store, BOARD, "Quince Lane"), reason="asked")
    held.go.set()
    assert states(await run) == {"finder": "done", "writer": "done", "other": "failed"}
    assert await find_text(store, BOARD, "Quince Lane") == []


async def test_a_node_whose_failure_is_erased_is_tried_again(store):
    await Team(store, finder=leak).run()
    await erase(store, BOARD, await find_text(store, BOARD, "Quince Lane"), reason="asked")
    assert read_plan(await replay(store, BOARD)).nodes["finder"].state == "pending"
    assert (await Team(store).run()).complete


@pytest.mark.parametrize("node", ["finder", "writer"])
async def test_a_running_plan_outlasts_the_erasure_of_a_status(store, node):
    team = Team(store, writer=(held := Held(write_memo)))
    run = team.start()
    await held.entered.wait()
    await erase_last(store, "status", node)
    held.go.set()
    assert (await run).complete
    assert team.calls["finder"] == 1


async def test_an_erased_refusal_leaves_its_gate_undecided(store):
    await Team(store).run(gated(), gate_timeout=0)
    await refuse(store, BOARD, by="editor", reason="names Quince Lane")
    await erase_last(store, "gates", "finder->writer")
    assert states(await Team(store).run(gated(), gate_timeout=0))["writer"] == "waiting"


async def test_an_erased_approval_stands_once_the_work_behind_it_is_done(store):
    async def ask(attempt):
        return [Write("open_questions", "Who signs?")]

    middle = Node("middle", "reader", "Read", reads=["facts"], writes=["open_questions"])
    last = Node(WRITER.id, "writer", "Write", reads=["facts", "open_questions"], writes=["memo"])
    edges = [
        Edge("finder", "middle", ["facts"], "approval"),
        Edge("middle", "writer", ["open_questions"], "approval"),
    ]
    plan, team = plan_of(FINDER, middle, last, edges=edges), Team(store, middle=ask)
    for _ in range(2):
        await team.run(plan, gate_timeout=0)
        await approve(store, BOARD, by="editor")
    await erase_last(store, "gates", "finder->middle")
    assert (await team.run(plan, gate_timeout=0)).complete


async def test_a_board_whose_plan_is_erased_says_so(store):
    await Team(store).run(gated(), gate_timeout=0)
    await erase(store, BOARD, await find_text(store, BOARD, "Onboard Acme"), reason="asked")
    with pytest.raises(ArgumentError, match="plan has been erased"):
        await Team(store).run(gated())


async def test_the_writes_under_an_erased_fault_are_not_laid_to_another_attempt(store):
    async def third_time_lucky(attempt):
        calls = team.calls["finder"]
        return (
            await find(attempt) if calls > 2 else [Write("facts", fact(source=f"nowhere{calls}"))]
        )

    team = Team(store, finder=third_time_lucky)
    while not (result := await team.run()).complete:
        pass
    first, second = result.dropped
    await erase(store, BOARD, [second.sequence], reason="asked")
    assert read_plan(await replay(store, BOARD)).dropped == [first]
