import json
import re
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Literal, NamedTuple

import msgspec
import pydantic
import pytest
from jsonschema import Draft202012Validator

from blackboard import Agent, ArgumentError, Keys, Level, Premise
from blackboard.tools import ToolSet
from tests.tools.boards import REGIONS, call, opened


@dataclass
class Tree:
    value: int
    children: "list[Tree]"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    size: tuple[int, Annotated[int, pydantic.Field(gt=0)]]


class Point(NamedTuple):
    x: int
    y: int = 0


class Start(msgspec.Struct, tag=True):
    at: Point


class Stop(msgspec.Struct, tag=True):
    pass


Keywords = msgspec.defstruct(
    "Keywords",
    [("ref", Tree), ("discriminator", int), ("default", list), ("type", str, "array")],
    rename={"ref": "$ref"},
)
LEAF = {"value": 1, "children": []}
CASES = {
    "recursive": (Tree, {"value": 0, "children": [LEAF]}, {"value": 0, "children": [{}]}),
    "number": (list[make_dataclass("Item", [("a", int)])], [{"a": 1}], [{"a": "x"}]),
    "text": (list[make_dataclass("Item", [("a", str)])], [{"a": "x"}], [{"a": 1}]),
    "flag": (list[make_dataclass("Item", [("a", bool)])], [{"a": True}], [{"a": 1}]),
    "foreign": (list[make_dataclass("Größe", [("a", int)])], [{"a": 1}], [{}]),
    "pydantic": (Cat, {"kind": "cat", "friend": {"kind": "cat"}}, {"kind": "cat", "friend": {}}),
    "discriminated": (
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        {"kind": "dog", "size": [1, 2]},
        {"kind": "dog", "size": [1, 0]},
    ),
    "tuple": (tuple[int, str], [1, "a"], [1, "a", 2]),
    "tagged": (Start | Stop, {"type": "Start", "at": [1]}, {"type": "Start", "at": [1, 2, 3]}),
    "mapping": (dict[str, Tree | None], {"a": LEAF, "b": None}, {"a": 1}),
    "keywords": (
        Keywords,
        {"$ref": LEAF, "discriminator": 1, "default": []},
        {"$ref": LEAF, "discriminator": "x", "default": []},
    ),
}
TYPED = [Level(name, schema=case[0]) for name, case in CASES.items()]


def schemas(toolset):
    return {
        each["name"].removeprefix("blackboard_"): each["inputSchema"]
        for each in toolset.definitions()
    }


def objects_in(part):
    if isinstance(part, dict):
        yield part
    if isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            yield from objects_in(child)


async def test_every_schema_is_valid_and_within_the_providers_rules(where):
    regions = [
        *REGIONS,
        *TYPED,
        Keys("trees", schema=list[Tree]),
        Premise("odd name/é", schema=int),
    ]
    async with opened(where, regions) as (_, board):
        toolset = await ToolSet.for_board(board, ack=True, wait=True)
    assert len(toolset.names) == 19
    for mcp, anthropic, chat, responses in zip(
        toolset.definitions(),
        toolset.for_anthropic(),
        toolset.for_openai(),
        toolset.for_openai("responses"),
        strict=True,
    ):
        schema, about = mcp["inputSchema"], {key: mcp[key] for key in ("name", "description")}
        function = {**about, "parameters": schema, "strict": False}
        assert anthropic == {**about, "input_schema": schema}
        assert chat == {"type": "function", "function": function}
        assert responses == {"type": "function", **function}
        assert json.loads(json.dumps(mcp)) == mcp
        assert 0 < len(mcp["description"]) <= 1024
        for name in mcp["name"], *schema["properties"], *schema.get("$defs", ()):
            assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name)
        Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object"
        assert schema.keys() <= {"type", "properties", "required", "additionalProperties", "$defs"}
        assert not schema["properties"].keys() & {"writer", "agent"}
        for part in objects_in(schema):
            if part.get("type") == "array":
                assert isinstance(part["items"], dict)
            if isinstance(part.get("$ref"), str):
                assert part["$ref"].removeprefix("#/$defs/") in schema["$defs"]


async def test_each_regions_choice_agrees_with_the_board_on_what_fits(where):
    async with opened(where, TYPED) as (_, board):
        toolset = await ToolSet.for_board(board)
        schema = schemas(toolset)["write"]
        choices = schema["properties"]["content"]["anyOf"]
        for choice, (name, (_, good, bad)) in zip(choices, CASES.items(), strict=True):
            assert choice["description"].startswith(f"For {name}.")
            assert Draft202012Validator(schema).is_valid({"level": name, "content": good})
            own = Draft202012Validator({**choice, "$defs": schema["$defs"]})
            assert (own.is_valid(good), own.is_valid(bad)) == (True, False), name
            assert (await call(toolset, "write", level=name, content=good))["status"] == "written"
            assert (await call(toolset, "write", level=name, content=bad))["status"] == "rejected"


async def test_a_push_shows_the_schema_of_one_element():
    async with opened(regions=[Keys("trees", schema=list[Tree])]) as (_, board):
        found = schemas(await ToolSet.for_board(board))
    for name, good, bad in ("push_key", LEAF, [LEAF]), ("put_key", [LEAF], LEAF):
        validator = Draft202012Validator(found[name])
        assert validator.is_valid({"region": "trees", "key": "k", "value": good})
        assert not validator.is_valid({"region": "trees", "key": "k", "value": bad})


async def test_a_unique_level_asks_for_its_field(where):
    async with opened(where, [Level("pages", unique_by="url")]) as (_, board):
        validator = Draft202012Validator(schemas(await ToolSet.for_board(board))["write"])
    assert validator.is_valid({"level": "pages", "content": {"url": "a"}})
    assert not validator.is_valid({"level": "pages", "content": {"title": "a"}})


async def test_a_schema_that_regions_share_is_shown_once():
    async with opened(regions=[Level(name, schema=Tree) for name in "abc"]) as (_, board):
        schema = schemas(await ToolSet.for_board(board))["write"]
    assert schema["properties"]["content"]["description"] == "For a, b, c."
    assert list(schema["$defs"]) == ["Tree"]


async def test_the_tools_list_only_what_the_agent_may_use(where):
    agent = Agent("ops", reads_from=["signals", "limit"], writes_to=["findings"])
    async with opened(where, agents=[agent]) as (_, board):
        toolset = await ToolSet.for_board(board)
    found = schemas(toolset)
    assert list(found) == ["read_regions", "read_level", "read_premise", "read_board", "write"]
    assert found["read_level"]["properties"]["level"]["enum"] == ["signals"]
    assert found["write"]["properties"]["level"]["enum"] == ["findings"]
    assert "memory" not in json.dumps(found)
    with pytest.raises(ArgumentError, match="'chat' or 'responses'"):
        toolset.for_openai("assistants")
