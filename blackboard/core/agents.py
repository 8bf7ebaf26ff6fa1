"""An agent's declaration, what it is told, and the board as it sees it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol, TypeAlias, cast

from msgspec import Struct

from blackboard.core.agent_keys import AgentKeys
from blackboard.core.arguments import (
    Duration,
    check_callable,
    check_duration,
    check_integer,
    check_name,
    check_names,
)
from blackboard.core.commands import Command, SetPremise, Write
from blackboard.core.errors import ArgumentError, ArgumentTypeError, listing
from blackboard.core.events import Delivery
from blackboard.core.regions import Region
from blackboard.core.results import (
    BoardChange,
    CommitResult,
    Contribution,
    PremiseState,
    Refusal,
    Rejected,
    Written,
    sole,
)


class Notification(Struct, frozen=True):
    """Tells an agent that it is owed the writes to `regions` between two sequences."""

    notification_id: int
    board_id: str
    agent: str
    from_sequence: int
    to_sequence: int
    regions: frozenset[str]
    previous_error: str | None = None


class Scopes(Struct, frozen=True):
    """The regions that an agent may read, and those it may write, as declared now."""

    readable: frozenset[str]
    writable: frozenset[str]


class AgentBoard(Protocol):
    """The board as one agent sees it, in the board's process or over HTTP."""

    @property
    def board_id(self) -> str: ...

    @property
    def agent(self) -> str: ...

    @property
    def note(self) -> Notification | None:
        """The notification of the turn that this board was made for, if it was."""

    async def read_regions(self) -> list[Region]:
        """The regions that this agent may read or write."""

    async def scopes(self) -> Scopes:
        """Which regions this agent may read, and which it may write."""

    async def read_level(
        self,
        level: str,
        from_sequence: int = 0,
        limit: int | None = None,
        *,
        to_sequence: int | None = None,
    ) -> list[Contribution]:
        """A level's contributions, oldest first."""

    async def read_premise(self, premise: str) -> PremiseState:
        """A premise's value and version."""

    async def read_board(
        self, from_sequence: int = 0, limit: int | None = None, *, to_sequence: int | None = None
    ) -> list[BoardChange]:
        """The writes to every region that this agent may read, oldest first."""

    async def changes(self, note: Notification) -> list[BoardChange]:
        """Exactly the writes that a notification covers."""

    async def write(
        self, level: str, content: object, *, idempotency_key: str | None = None
    ) -> Written | Rejected:
        """Add a contribution to a level."""

    async def set_premise(
        self,
        premise: str,
        value: object,
        expected_version: int,
        *,
        idempotency_key: str | None = None,
    ) -> Written | Refusal:
        """Replace a premise's value, if it is still at `expected_version`."""

    async def commit(
        self, commands: Iterable[Command], *, idempotency_key: str | None = None
    ) -> CommitResult:
        """Land the commands whole or not at all: a result for each, or the first refusal."""

    async def check(self, commands: Iterable[Command]) -> Refusal | None:
        """The refusal that `commit` would get now, or None. Logs nothing."""

    def keys(self, region: str) -> AgentKeys:
        """The keys of a Keys region."""

    async def ack(self, notification_id: int) -> None:
        """Move this agent's cursor up to a notification's id."""

    async def next_notification(
        self, after: int = 0, timeout: Duration | None = None
    ) -> Notification | None:
        """Wait to be owed a write past `after`. None on timeout, or when the run has ended."""


class WritesByCommit(ABC):
    """For an AgentBoard: a single write is a group of one."""

    @abstractmethod
    async def commit(
        self, commands: Iterable[Command], *, idempotency_key: str | None = None
    ) -> CommitResult: ...

    async def write(
        self, level: str, content: object, *, idempotency_key: str | None = None
    ) -> Written | Rejected:
        result = await self.commit([Write(level, content)], idempotency_key=idempotency_key)
        return cast("Written | Rejected", sole(result))

    async def set_premise(
        self,
        premise: str,
        value: object,
        expected_version: int,
        *,
        idempotency_key: str | None = None,
    ) -> Written | Refusal:
        command = SetPremise(premise, value, expected_version)
        result = await self.commit([command], idempotency_key=idempotency_key)
        return cast("Written | Refusal", sole(result))


TurnResult: TypeAlias = Iterable[Command] | Command | None
TurnHandler: TypeAlias = Callable[[AgentBoard, Notification], Awaitable[TurnResult]]


@dataclass(frozen=True, init=False)
class Agent:
    """Who an agent is, what it may touch, and how it is told of changes.

    Give at most one of `run`, `notify` and `address`; with none, the agent pulls.
    """

    name: str
    run: TurnHandler | None
    notify: Callable[[Notification], object] | None
    address: str | None = field(repr=False)
    subscribes_to: frozenset[str] | None
    writes_to: frozenset[str] | None
    reads_from: frozenset[str] | None
    retries: int
    skip_failed: bool
    timeout: timedelta | None
    lease: timedelta

    def __init__(
        self,
        name: str,
        *,
        run: TurnHandler | None = None,
        notify: Callable[[Notification], object] | None = None,
        address: str | None = None,
        subscribes_to: Iterable[str] | None = None,
        writes_to: Iterable[str] | None = None,
        reads_from: Iterable[str] | None = None,
        retries: int = 2,
        skip_failed: bool = False,
        timeout: Duration | None = None,
        lease: Duration = 10,
    ) -> None:
        name = check_name(name, "an agent's name")
        check_callable(run, "run")
        check_callable(notify, "notify")
        if not isinstance(address, str | None):
            raise ArgumentTypeError(f"address must be a string, not {type(address).__name__}")
        if sum(way is not None for way in (run, notify, address)) > 1:
            raise ArgumentError(f"agent {name!r} takes only one of run, notify and address")
        subscribed = check_names(subscribes_to, "subscribes_to")
        readable = check_names(reads_from, "reads_from")
        if subscribed is not None and readable is not None and subscribed - readable:
            raise ArgumentError(
                f"agent {name!r} subscribes to {listing(subscribed - readable)} but may not read "
                "there; add it to reads_from"
            )
        vars(self).update(
            name=name,
            run=run,
            notify=notify,
            address=address,
            subscribes_to=subscribed,
            writes_to=check_names(writes_to, "writes_to"),
            reads_from=readable,
            retries=check_integer(retries, "retries"),
            skip_failed=bool(skip_failed),
            timeout=None if timeout is None else check_duration(timeout, "timeout", positive=True),
            lease=check_duration(lease, "lease", positive=True),
        )


def delivery_of(agent: Agent) -> Delivery:
    if agent.run is not None:
        return "run"
    if agent.notify is not None:
        return "notify"
    return "pull" if agent.address is None else "address"


def check_notification(note: object) -> None:
    if not isinstance(note, Notification):
        raise ArgumentTypeError(f"changes takes a Notification, not {type(note).__name__}")


def check_notification_id(notification_id: object) -> int:
    if isinstance(notification_id, Notification):
        raise ArgumentTypeError("ack takes an id: write ack(note.notification_id)")
    return check_integer(notification_id, "notification_id")
