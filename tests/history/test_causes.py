import pytest

from blackboard import Agent, ArgumentError, Level, Write, attach_model, create_model, why
from tests.history.boards import agents, incident


def story(changes):
    return [(change.writer, change.region, change.content) for change in changes]


async def test_a_write_is_traced_through_each_turn_to_one_that_no_turn_made(store):
    reader = await incident(store)
    explanation = await why(store, "case", reader.read_level("reports")[0].sequence)
    last, middle, first = explanation.causes
    assert story(cause.change for cause in explanation.causes) == [
        ("report", "reports", "saw 7"),
        ("triage", "findings", 7),
        ("pager", "signals", 7),
    ]
    assert (last.turn.agent, last.woken_by) == ("report", (middle.change.sequence,))
    assert (middle.turn.agent, middle.woken_by) == ("triage", (first.change.sequence,))
    assert (first.turn, first.woken_by) == (None, ())
    assert story(explanation.premises) == [(None, "limit", 5)]
    nearest = await why(store, "case", last.change.sequence, limit=2)
    assert nearest.causes == [last, middle]


async def test_a_premise_that_woke_a_turn_is_a_cause_of_its_direct_writes(store):
    async def announce(board, note):
        await board.write("notes", "the limit moved")

    await incident(store)
    async with attach_model(board_id="case", store=store, agents=agents(announce)) as model:
        moved = await model.control.set_premise("limit", 1, 1, writer="ops")
        await model.control.drain()
    explanation = await why(store, "case", model.reader.read_level("notes")[-1].sequence)
    assert story([explanation.causes[-1].change]) == [("ops", "limit", 1)]
    assert story(explanation.premises) == [("ops", "limit", 1)]
    assert story((await why(store, "case", moved.sequence)).premises) == [(None, "limit", 5)]


async def test_a_cause_reached_by_many_paths_is_listed_once(store):
    def doubling(number):
        async def run(board, note):
            return [Write(f"l{number + 1}", side) for side in "ab"]

        return Agent(f"a{number}", run=run, subscribes_to=[f"l{number}"])

    async with create_model(
        board_id="case",
        store=store,
        regions=[Level(f"l{number}") for number in range(31)],
        agents=[doubling(number) for number in range(30)],
    ) as model:
        await model.control.write("l0", "seed", writer="w")
        await model.control.drain()
    *earlier, _, last = model.reader.read_board()
    causes = (await why(store, "case", last.sequence)).causes
    assert [cause.change for cause in causes] == [last, *reversed(earlier)]


async def test_asking_about_what_is_no_write_points_to_one(store):
    head = (await incident(store)).sequence
    with pytest.raises(ArgumentError, match=f"not a write; the last write before it is {head - 1}"):
        await why(store, "case", head)
    with pytest.raises(ArgumentError, match=f"the log ends at {head}"):
        await why(store, "case", head + 1)
