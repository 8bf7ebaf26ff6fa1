import re

import pytest
from markdown_it import MarkdownIt

from blackboard.plans import (
    Criterion,
    Edge,
    Node,
    Plan,
    PlanError,
    Policy,
    plan_markdown,
    plan_mermaid,
)

AWKWARD = '1. <b>"a"</b> | [x](y) *z* `c` _u_ &amp; "] --> end %% #35; ![i](j)'


def tone(attempt):
    return []


PLAN = Plan(
    mission="Write it",
    success=["memo"],
    nodes=[
        Node("a", "Reader", "j", writes=["facts"], exit_criteria=["Be brief", Criterion("facts")]),
        Node("b", "Critic", "j", ["a"]),
        Node("end", "Writer", "j", ["b"], ["facts"], ["memo"], check=tone),
    ],
    edges=[Edge("a", "end", ["facts"], "approval")],
)


def test_the_tree_has_each_node_once_under_its_deepest_parent():
    tree = "- ROOT\n  - a: Reader\n    - b: Critic\n      - end: Writer (also after a)\n"
    assert tree in plan_markdown(PLAN)


def test_a_card_says_which_exit_criteria_are_enforced():
    found = re.findall(r"- (Enforced|Prompt only): (\w+ \w+)", plan_markdown(PLAN))
    assert found == [
        ("Enforced", "facts has"),
        ("Prompt only", "Be brief"),
        ("Enforced", "memo is"),
        ("Enforced", "The check"),
    ]
    assert "The check tone finds" in plan_markdown(PLAN)


def test_the_edge_table_has_the_implied_edges_too():
    assert plan_markdown(PLAN).splitlines()[-4:] == [
        "| a | end | facts | approval |",
        "| a | b |  |  |",
        "| b | end |  |  |",
        "| end | ROOT | memo |  |",
    ]


def test_the_flowchart_dots_gated_edges_and_uses_ids_of_its_own():
    assert [line.strip() for line in plan_mermaid(PLAN).splitlines()] == [
        "flowchart TD",
        'n0["a<br>Reader"]',
        'n1["b<br>Critic"]',
        'n2["end<br>Writer"]',
        'root(["ROOT"])',
        'n0 -.->|"facts<br>approval"| n2',
        "n0 --> n1",
        "n1 --> n2",
        'n2 -->|"memo"| root',
    ]


def plan_saying(words):
    node = Node("a", words, words, writes=["memo"], steps=[words], must_not=[words])
    return Plan(
        mission=words,
        success=["memo"],
        constraints=[words],
        policies=[Policy("p", "1", words)],
        nodes=[node],
    )


def test_a_users_text_stays_text_in_markdown():
    def rendered(words):
        return MarkdownIt().enable("table").render(plan_markdown(plan_saying(words)))

    escaped = AWKWARD.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert rendered(AWKWARD) == rendered("WORDS").replace("WORDS", escaped.replace('"', "&quot;"))


def test_a_users_text_stays_text_in_mermaid():
    [label] = re.findall(r'n0\["a<br>(.*)"\]\n', plan_mermaid(plan_saying(f"{AWKWARD}\nmore")))
    assert re.fullmatch(r"([a-z0-9 ]|#\d+;)+", label)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == f"{AWKWARD} more"


@pytest.mark.parametrize("show", [plan_markdown, plan_mermaid])
def test_an_unsound_plan_is_refused(show):
    with pytest.raises(PlanError, match="no node produces 'memo'"):
        show(Plan(mission="m", success=["memo"], nodes=[Node("a", "r", "j")]))
