"""What a writer can ask for, and the checked, encoded form in which it waits its turn."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, TypeAlias

from msgspec import Struct

from blackboard.core.arguments import check_integer, check_name
from blackboard.core.content import encode_content
from blackboard.core.errors import ArgumentTypeError, ContentError
from blackboard.core.limits import MAX_GROUP_BYTES, MAX_GROUP_COMMANDS, MEBIBYTE
from blackboard.core.regions import RegionKind


class Write(Struct, frozen=True):
    """Add a contribution to a level."""

    level: str
    content: Any


class SetPremise(Struct, frozen=True):
    """Replace a premise's value, if it is still at `expected_version` (0 when unset)."""

    premise: str
    value: Any
    expected_version: int


Command: TypeAlias = Write | SetPremise


class Step(Struct, gc=False):
    """One command, detached from the caller's objects."""

    kind: RegionKind
    region: str
    content: bytes
    expected_version: int | None = None


class Group(Struct, gc=False):
    """Steps that land together or not at all."""

    writer: str
    steps: tuple[Step, ...]
    size_bytes: int
    idempotency_key: str | None = None
    turn: int | None = None


def write_step(level: str, content: object) -> Step:
    return Step("level", check_name(level, "a level's name"), encode_content(content, level))


def prepare_step(command: object) -> Step:
    if isinstance(command, Write):
        return write_step(command.level, command.content)
    if isinstance(command, SetPremise):
        return Step(
            "premise",
            check_name(command.premise, "a premise's name"),
            encode_content(command.value, command.premise),
            check_integer(command.expected_version, "expected_version"),
        )
    raise ArgumentTypeError(
        f"expected a command such as Write(level, content), not {type(command).__name__}"
    )


def prepare_group(
    commands: Iterable[Command], writer: str, idempotency_key: str | None, turn: int | None
) -> Group:
    if type(commands) is not list and (
        isinstance(commands, str | bytes | dict) or not isinstance(commands, Iterable)
    ):
        raise ArgumentTypeError(
            "expected a list of commands such as [Write(level, content)], "
            f"not {type(commands).__name__}"
        )
    steps = []
    size_bytes = 0
    for command in islice(commands, MAX_GROUP_COMMANDS + 1):
        step = prepare_step(command)
        steps.append(step)
        size_bytes += len(step.content)
        if size_bytes > MAX_GROUP_BYTES:
            raise group_too_large(f"{MAX_GROUP_BYTES // MEBIBYTE} MiB of content")
    if len(steps) > MAX_GROUP_COMMANDS:
        raise group_too_large(f"{MAX_GROUP_COMMANDS:,} commands")
    return Group(writer, tuple(steps), size_bytes, check_idempotency_key(idempotency_key), turn)


def check_idempotency_key(key: str | None) -> str | None:
    return None if key is None else check_name(key, "idempotency_key")


def group_too_large(limit: str) -> ContentError:
    return ContentError(f"an atomic group is larger than the limit of {limit}; split it")
