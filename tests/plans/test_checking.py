import pytest
from msgspec.structs import replace

from blackboard import InMemoryStore, UnknownBoardError, replay
from blackboard.plans import (
    ROOT,
    Collection,
    Criterion,
    Edge,
    Field,
    Gate,
    PlanError,
    check_plan,
)
from tests.plans.scene import BOARD, FINDER, WRITER, Team, finder_called, plan_of


def with_finder(**changes):
    return plan_of(replace(FINDER, **changes), WRITER)


def with_edge(*parts):
    return plan_of(edges=[Edge(*parts)])


def test_a_sound_plan_has_no_problems():
    assert check_plan(plan_of()) == []


def test_all_problems_are_reported_together_each_at_its_place():
    plan = plan_of(
        replace(FINDER, depends_on=["writer", "ghost"], writes=["facts", "status"]),
        replace(WRITER, reads=["fact"]),
        success=["memo", "brief"],
        edges=[Edge("finder", "writer", ["flags"])],
    )
    expected = [
        ("nodes[0].depends_on[1]", "'ghost', which is no node"),
        ("nodes[0].writes[1]", "cannot write status: only the orchestrator moves it"),
        ("nodes[1].reads[0]", "did you mean 'facts'"),
        ("edges[0].payload[0]", "which 'finder' cannot write"),
        ("edges[0].payload[0]", "which 'writer' cannot read"),
        ("nodes[0]", "cycle: finder -> writer -> finder. Break it at a human gate"),
        ("success[1]", "no node produces 'brief'"),
    ]
    for problem, (place, words) in zip(check_plan(plan), expected, strict=True):
        assert str(problem).startswith(f"plan.{place}: ")
        assert words in problem.message


PROBLEMS = {
    "the mission is empty": plan_of(mission=" "),
    "node 'finder' is given twice": plan_of(FINDER, FINDER, WRITER),
    "the name 'orchestrator' is taken": plan_of(FINDER, WRITER, finder_called("orchestrator")),
    "an id has no '->'": plan_of(FINDER, WRITER, finder_called("a->b")),
    "'audit', which is no state path": with_finder(reads=["audit"]),
    "cannot write mission": with_finder(writes=["mission"]),
    "'web', which is no source": with_finder(sources=["web"]),
    "at least one attempt": with_finder(attempts=0),
    "must be some seconds": with_finder(timeout=0),
    "a check is a function": with_finder(check=5),
    "cycle: finder -> finder": with_finder(depends_on=["finder"]),
    "Expected `array`, got `str` - at `$.nodes[0].reads`": with_finder(reads="facts"),
    "does not write 'flags'": with_finder(exit_criteria=[Criterion("flags")]),
    "has no field 'x'": with_finder(exit_criteria=[Criterion("facts", field="x", covers=["a"])]),
    "which version stands would be chance": plan_of(FINDER, WRITER, replace(WRITER, id="other")),
    "must name its payload": with_edge("finder", "writer"),
    "an edge leads to 'nobody'": with_edge("finder", "nobody", ["facts"]),
    "only an artifact named in success": with_edge("finder", ROOT, ["facts"]),
    "which 'ROOT' cannot write": with_edge(ROOT, "writer", ["facts"]),
    "either an approval or a check": with_edge("finder", "writer", ["facts"], Gate()),
    "its gate a Gate": with_edge("finder", "writer", ["facts"], {"approval": True}),
    "have no provenance": plan_of(state={"ideas": Collection({"text": "text"})}),
    "the name 'gates' is taken": plan_of(state={"gates": Collection()}),
    "'open_questions', which is no claim collection": plan_of(
        state={"ideas": Collection({"why": Field(cites=["open_questions"])})}
    ),
    "a default, until state replaces or removes plan_steps": plan_of(state={"flags": None}),
}


@pytest.mark.parametrize("words", PROBLEMS)
def test_one_mistake_is_one_error_that_names_it(words):
    (problem,) = check_plan(PROBLEMS[words])
    assert words in problem.message
    assert not problem.is_warning


async def test_more_than_seven_nodes_is_only_a_warning():
    spares = [finder_called(f"spare{number}", writes=[]) for number in range(6)]
    assert check_plan(plan_of(FINDER, WRITER, *spares[:5])) == []

    async def idle(attempt):
        return None

    team = Team(InMemoryStore(), **{node.id: idle for node in spares})
    with pytest.warns(UserWarning, match="8 nodes are more than the 7"):
        assert (await team.run(plan_of(FINDER, WRITER, *spares))).complete


async def test_what_the_application_left_out_is_reported_with_the_rest_before_anything_runs():
    team = Team(InMemoryStore())
    plan = plan_of(
        replace(FINDER, tools=["search"], check="is_fair"), replace(WRITER, id="w"), mission=""
    )
    with pytest.raises(PlanError) as raised:
        await team.run(plan, sources={})
    assert [problem.place for problem in raised.value.problems] == [
        ("mission",),
        ("nodes", 0, "sources"),
        ("nodes", 0, "tools"),
        ("nodes", 0, "check"),
        ("nodes", 1),
    ]
    assert not team.calls
    with pytest.raises(UnknownBoardError):
        await replay(team.store, BOARD)
