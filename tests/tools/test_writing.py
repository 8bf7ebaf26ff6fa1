import asyncio

import pytest

from blackboard import Agent, ArgumentError, Conflict, Level, Write
from blackboard.tools import ToolSet
from tests.tools.boards import REGIONS, call, contents, opened

KEY = {"region": "memory", "key": "k"}


async def test_staged_writes_are_checked_at_once_and_only_collected(where):
    async with opened(where, [*REGIONS, Level("counts", schema=list[int])]) as (model, board):
        toolset = await ToolSet.for_board(board, staged=True)
        head = model.reader.sequence
        content = [1]
        narrowed = toolset.select("blackboard_write")
        await asyncio.gather(
            *(call(narrowed, "write", "id", level="counts", content=content) for _ in range(3))
        )
        content.append("changed afterwards")
        assert (await call(toolset, "write", level="counts", content="x"))["cause"] == "admission"
        assert (toolset.commands, model.reader.sequence) == ([Write("counts", [1])], head)


async def test_a_staged_write_is_checked_after_those_staged_before(where):
    async with opened(where) as (model, board):
        toolset = await ToolSet.for_board(board, staged=True)
        await call(toolset, "set_premise", premise="limit", value=1, expected_version=1)
        second = await call(toolset, "set_premise", premise="limit", value=2, expected_version=1)
        assert second["current_version"] == 2
        assert "counts your staged writes" in second["reason"]
        await call(toolset, "set_premise", premise="limit", value=2, expected_version=2)
        await board.commit(toolset.commands)
        assert model.reader.read_premise("limit").value == 2


async def test_a_write_is_not_blamed_for_an_earlier_one_that_has_gone_stale(where):
    async with opened(where) as (model, board):
        toolset = await ToolSet.for_board(board, staged=True)
        await call(toolset, "set_premise", premise="limit", value=1, expected_version=1)
        await model.control.set_premise("limit", 9, 1, writer="two")
        refused = await call(toolset, "write", level="findings", content=1)
        assert refused["cause"] == "stale"
        assert "staged earlier" in refused["reason"]


async def test_a_staged_take_lands_only_on_the_value_that_the_model_saw(where):
    async with opened(where) as (_, board):
        toolset = await ToolSet.for_board(board, staged=True)
        assert (await call(toolset, "take_key", **KEY))["cause"] == "no_value"
        await board.keys("memory").put("k", "seen")
        assert (await call(toolset, "take_key", expected_version=5, **KEY))["status"] == "conflict"
        assert (await call(toolset, "take_key", **KEY))["value"] == "seen"
        assert (await toolset.run("blackboard_take_key", KEY)).is_error
        await board.keys("memory").put("k", "unseen")
        assert await board.commit(toolset.commands) == Conflict(2)


@pytest.mark.parametrize("staged", [False, True])
async def test_a_value_too_long_to_show_is_not_taken_unread(staged):
    async with opened() as (model, board):
        await board.keys("memory").put("k", "x" * 20_000)
        toolset = await ToolSet.for_board(board, staged=staged)
        result = await toolset.run("blackboard_take_key", KEY)
        assert result.is_error
        assert "expected_version 1" in result.content
        assert (model.reader.keys("memory").entry("k").state, toolset.commands) == ("unlocked", [])
        assert (await call(toolset, "take_key", expected_version=1, **KEY))["truncated"]


async def test_a_turn_retried_after_a_provider_error_doubles_nothing(where):
    attempts = []

    async def run(board, note):
        attempts.append(note)
        toolset = await ToolSet.for_board(board, staged=True)
        # A model asked again words its answer differently, under new ids.
        wording = f"attempt {len(attempts)}"
        await call(toolset, "write", wording, level="findings", content=wording)
        if len(attempts) == 1:
            raise ConnectionError
        return toolset.commands

    agent = Agent("ops", run=run if where == "local" else None, subscribes_to=["signals"])
    async with opened(where, agents=[agent], goal=lambda r: r.count("findings")) as (model, board):
        await model.control.write("signals", 1, writer="two")
        async with asyncio.timeout(20):
            await (model.control.wait_closed() if where == "local" else board.serve(run))
        assert contents(model) == ["attempt 2"]


async def test_a_staged_set_has_no_ack_and_no_claims():
    async with opened() as (_, board):
        assert not (await ToolSet.for_board(board, staged=True)).owns("blackboard_claim_key")
        with pytest.raises(ArgumentError, match="acknowledges by returning"):
            await ToolSet.for_board(board, staged=True, ack=True)
