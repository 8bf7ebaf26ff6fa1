import json
import random

import pytest

from blackboard import Agent, Keys, Level, Write
from blackboard.tools import ToolSet
from tests.tools.boards import call, opened

AWKWARD = 'a é"\\\n\x00😀'


async def within(budget, toolset, name, **arguments):
    result = await toolset.run(f"blackboard_{name}", arguments)
    assert not result.is_error, result.content
    assert len(result.content.encode()) <= budget
    return json.loads(result.content)


async def whole(shown, field, read_from):
    """A value, put together from its parts if it was cut."""
    if field in shown:
        return shown[field]
    text = shown[f"{field}_json_part"]
    while (offset := shown["next_offset"]) is not None:
        shown = await read_from(offset)
        assert shown[f"{field}_json_part"]
        text += shown[f"{field}_json_part"]
    return json.loads(text)


async def all_writes(budget, toolset, name, label, **arguments):
    found, cursor = [], 0
    while True:
        page = await within(budget, toolset, name, from_sequence=cursor, **arguments)
        for entry in page[label]:

            async def read_from(offset, sequence=entry["sequence"]):
                place = {"from_sequence": sequence, "offset": offset}
                return (await within(budget, toolset, name, **place, **arguments))[label][0]

            found.append(await whole(entry, "content", read_from))
        assert page["next_from_sequence"] > cursor
        cursor = page["next_from_sequence"]
        if not page["has_more"]:
            return found


async def read_everything_back(where, seed):
    chance = random.Random(seed)
    budget = chance.choice([256, 300, 1000, 4096])

    def value():
        length = chance.choice([0, 3, 3, budget // 8, chance.randrange(budget)])
        text = "".join(chance.choices(AWKWARD, k=length))
        return chance.choice([text, [text, None], {text: 1.5}])

    async with opened(where) as (_, board):
        written = [value() for _ in range(chance.randrange(1, 40))]
        await board.commit([Write("findings", each) for each in written])
        toolset = await ToolSet.for_board(board, max_bytes=budget)
        level = await all_writes(budget, toolset, "read_level", "contributions", level="findings")
        assert level == written
        assert await all_writes(budget, toolset, "read_board", "changes") == [500, *written]

        long = [value(), AWKWARD * (budget // 10)]
        await board.set_premise("limit", long, 1)
        await board.keys("memory").put("k", long)
        for name, place in (
            ("read_premise", {"premise": "limit"}),
            ("get_key", {"region": "memory", "key": "k"}),
        ):

            def read_from(offset, name=name, place=place):
                return within(budget, toolset, name, offset=offset, **place)

            assert await whole(await read_from(0), "value", read_from) == long


@pytest.mark.parametrize("seed", range(20))
async def test_cursors_give_back_everything_and_no_answer_is_over_budget(seed):
    await read_everything_back("local", seed)


async def test_cursors_give_back_everything_from_a_remote_board():
    await read_everything_back("remote", 2)


async def test_the_cursor_passes_one_huge_contribution_within_the_default_budget(where):
    async with opened(where) as (_, board):
        await board.commit([Write("findings", "x" * 3_000_000), Write("findings", "after")])
        toolset = await ToolSet.for_board(board)
        first = await within(16_384, toolset, "read_level", level="findings")
        assert len(first["contributions"][0]["content_json_part"]) > 16_000
        cursor = first["next_from_sequence"]
        second = await call(toolset, "read_level", level="findings", from_sequence=cursor)
        assert [each["content"] for each in second["contributions"]] == ["after"]


@pytest.mark.parametrize(
    ("budget", "stem"), [(256, "name"), (4096, "😀" * 254)], ids=["short", "long"]
)
async def test_regions_keys_and_notifications_are_cut_too(budget, stem):
    names = [f"{stem}{number:02}" for number in range(40)]
    regions = [Keys(names[0]), *(Level(name, schema=list[str]) for name in names[1:])]
    agents = [Agent("ops", subscribes_to=names)]
    async with opened(regions=regions, agents=agents) as (model, board):
        other = model.control.as_agent(names[0])
        await other.commit([Write(name, ["x" * 20]) for name in names[1:]])
        for name in names:
            await other.keys(names[0]).put(name, 1)
        toolset = await ToolSet.for_board(board, wait=True, max_bytes=budget)
        for tool, label, cursor, arguments in (
            ("read_regions", "regions", "skip", {}),
            ("list_keys", "keys", "after", {"region": names[0]}),
        ):
            pages = [await within(budget, toolset, tool, **arguments)]
            while pages[-1].get("has_more"):
                arguments[cursor] = pages[-1][f"next_{cursor}"]
                pages.append(await within(budget, toolset, tool, **arguments))
            found = [each for page in pages for each in page[label]]
            assert [each if label == "keys" else each["name"] for each in found] == names
        note = (await within(budget, toolset, "wait"))["notification"]
        assert len(note["regions"]) + note["more_regions"] == 40
        assert len(await all_writes(budget, toolset, "read_board", "changes")) == 79
