import json

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from blackboard import InMemoryStore, Write, replay
from blackboard.plans import ROOT, Edge, read_plan
from tests.plans.scene import BOARD, FINDER, WRITER, Team, fact, fail, memo, plan_of, states

FLAG = {"id": "G1", "policy": "P1", "severity": "low", "related_facts": ["F2"]}


async def finder(attempt):
    facts = fact(), fact("F2", source="mail#9"), fact("unused")
    return [*(Write("facts", item) for item in facts), Write("flags", FLAG)]


async def writer(attempt):
    cites = ["F9"] if attempt.number == 1 else ["G1", "F1"]
    return [Write("memo", memo(*cites)), Write("open_questions", "Which SLA?")]


PLAN = plan_of(
    replace(FINDER, writes=["facts", "flags"], sources=["crm", "mail"]),
    replace(WRITER, reads=["facts", "flags"]),
)


@pytest.fixture
def team():
    return Team(InMemoryStore(), finder=finder, writer=writer)


async def test_the_json_has_artifacts_nodes_questions_and_provenance(team):
    found = json.loads((await team.run(PLAN)).to_json())
    artifact, provenance = found["artifacts"]["memo"], found["provenance"]["memo"]
    assert (artifact["content"], artifact["node"]) == ("Welcome", "writer")
    assert [(n["state"], n["attempts"]) for n in found["nodes"].values()] == [
        ("done", 1),
        ("done", 2),
    ]
    assert found["open_questions"] == ["Which SLA?"]
    assert provenance["sources"] == ["crm", "mail"]
    assert {key: (c["cites"], c["sources"]) for key, c in provenance["claims"].items()} == {
        "G1": (["F2"], []),
        "F2": ([], ["mail#9"]),
        "F1": ([], ["crm#2"]),
    }
    assert found["dropped"][0]["writes"] == [["memo", memo("F9")], ["open_questions", "Which SLA?"]]


async def test_the_markdown_leads_from_artifact_to_facts_to_sources(team):
    assert [line for line in (await team.run(PLAN)).to_markdown().splitlines() if line] == [
        "# Onboard Acme.",
        "The plan is complete.",
        "| Node | Status | Attempts | Note |",
        "| --- | --- | --- | --- |",
        "| finder | done | 1 |  |",
        "| writer | done | 2 |  |",
        "## memo",
        "```text",
        "Welcome",
        "```",
        "By writer. It cites G1, F1, and so rests on crm, mail.",
        "| Id | In | Says | Rests on |",
        "| --- | --- | --- | --- |",
        "| G1 | flags | P1; low | F2 |",
        r"| F2 | facts | Acme has 40 seats | mail\#9 |",
        r"| F1 | facts | Acme has 40 seats | crm\#2 |",
        "## Open questions",
        "- Which SLA?",
        "## Dropped attempts",
        "writer, attempt 1:",
        "- memo: cites 'F9', which does not exist",
    ]


async def test_an_unfinished_plan_says_what_was_not_delivered():
    report = (await Team(InMemoryStore(), writer=fail).run()).to_markdown()
    assert "The plan is not complete." in report
    assert "| writer | failed | 3 | it has no attempts left |" in report
    assert "## Not delivered\n\n- memo" in report


async def test_a_plan_can_be_read_at_every_point_of_its_log(team):
    await team.run(PLAN)
    reader = await replay(team.store, BOARD)
    start = reader.read_board()[2].sequence
    results = [read_plan(reader.at(sequence)) for sequence in range(start, reader.sequence + 1)]
    assert states(results[0]) == {"finder": "pending", "writer": "pending"}
    for result in results:
        assert bool(result.artifacts) == (states(result)["writer"] == "done")
    assert results[-1].complete


async def test_a_gate_holds_only_the_artifacts_that_its_edge_carries():
    async def both(attempt):
        return [Write("memo", memo("F1")), Write("brief", memo("F1"))]

    plan = plan_of(
        FINDER,
        replace(WRITER, writes=["memo", "brief"]),
        success=["memo", "brief"],
        edges=[Edge("writer", ROOT, ["memo"], "approval")],
    )
    result = await Team(InMemoryStore(), writer=both).run(plan, gate_timeout=0)
    assert list(result.artifacts) == ["brief"]


async def report_of(words):
    async def finder(attempt):
        if attempt.number == 1:
            raise ValueError(words)
        return [Write("facts", fact(words, claim=words, source=f"crm#{words}"))]

    async def writer(attempt):
        return [Write("memo", memo(words, content=words)), Write("open_questions", words)]

    return await Team(InMemoryStore(), finder=finder, writer=writer).run(plan_of(mission=words))


def parse(result):
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(result.to_markdown())
    return [part for block in blocks for part in block.children or [block]]


@pytest.mark.parametrize(
    "words",
    [
        "<script>alert(1)</script> &amp; ![x](y) [z](w)",
        "a | b \\| c\n\n# heading\n```\n````\n> quote",
        "**bold** _thin_ `code` ~~gone~~ \\",
        "---",
        "1.",
        "+ item",
    ],
)
async def test_text_that_looks_like_markup_stays_text(words):
    result = await report_of(words)
    parts, plain = parse(result), parse(await report_of("plain"))
    assert [part.type for part in parts] == [part.type for part in plain]
    assert [part.content for part in parts if part.type == "fence"] == [f"{words}\n"]
    assert [part.content for part in parts].count(" ".join(words.split())) == 4
    assert json.loads(result.to_json())["artifacts"]["memo"]["content"] == words


async def test_control_characters_are_shown_and_not_passed_on():
    report = (await report_of("a\x1b[2Jb\x07\u202e")).to_markdown()
    assert report.replace("\n", "").isprintable()
    assert "\na\\u001b[2Jb\\u0007\\u202e\n" in report
