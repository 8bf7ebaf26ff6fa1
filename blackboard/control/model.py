"""What an application holds while it takes part in a run."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from blackboard.control.attempts import current_attempt
from blackboard.control.board import LocalBoard
from blackboard.control.clock import SteppedClock
from blackboard.control.dispatcher import check_reachable
from blackboard.core.agents import Agent, AgentBoard, delivery_of
from blackboard.core.arguments import Duration, check_name, check_timeout
from blackboard.core.batch import Batch, confirm_head
from blackboard.core.commands import Command, Group, check_idempotency_key, write_step
from blackboard.core.decide import ending, opening, turns, writes
from blackboard.core.errors import (
    AgentFailedError,
    ArgumentTypeError,
    InsideTurnError,
    MissingRulesError,
    listing,
    loggable,
)
from blackboard.core.outcomes import RunOutcome
from blackboard.core.reader import BoardReader
from blackboard.core.regions import Region
from blackboard.core.results import CommitResult, Refusal, Rejected, Written, sole
from blackboard.core.rules import check_agent, check_region
from blackboard.core.schemas import schema_for

if TYPE_CHECKING:
    from blackboard.control.task import ControlTask


class Control:
    """Writes to a board, and steers its run."""

    def __init__(self, task: "ControlTask") -> None:
        self._task = task

    async def write(
        self, level: str, content: object, *, writer: str, idempotency_key: str | None = None
    ) -> Written | Rejected:
        """Add a contribution to a level."""
        # The busiest call, so it builds its group directly.
        step = write_step(level, content)
        group = Group(check_name(writer, "writer"), (step,), len(step.content))
        if idempotency_key is not None:
            group.idempotency_key = check_idempotency_key(idempotency_key)
        if current_attempt.get() is not None and (turn := self._turn_of(group.writer)):
            group.turn = turn.sequence
        result = await self._task.submit(writes.commit, (group,), group.size_bytes)
        return cast("Written | Rejected", sole(result))

    async def set_premise(
        self,
        premise: str,
        value: object,
        expected_version: int,
        *,
        writer: str,
        idempotency_key: str | None = None,
    ) -> Written | Refusal:
        """Replace a premise's value, if it is still at `expected_version` (0 when unset)."""
        return await self._board(writer, "writer").set_premise(
            premise, value, expected_version, idempotency_key=idempotency_key
        )

    async def commit(
        self, commands: Iterable[Command], *, writer: str, idempotency_key: str | None = None
    ) -> CommitResult:
        """Land the commands whole or not at all: a result for each, or the first refusal."""
        return await self._board(writer, "writer").commit(commands, idempotency_key=idempotency_key)

    async def ack(self, notification_id: int, *, agent: str) -> None:
        """Move an agent's cursor up to a notification's id. Repeating it is harmless."""
        await self._board(agent, "agent").ack(notification_id)

    def as_agent(self, name: str) -> AgentBoard:
        """The board as that agent sees it, within its scopes if it is registered."""
        return self._board(name, "an agent's name")

    async def declare(self, region: Region) -> None:
        """Add a region to the board."""
        check_region(region)

        def declare(batch: Batch) -> None:
            opening.declare(batch, region)
            if region.schema is not None:
                batch.on_discard(partial(setattr, batch, "schemas", batch.schemas))
                batch.schemas = batch.schemas | {region.name: schema_for(region.schema)}

        self._task.pinned |= region.schema is not None
        await self._task.submit(declare)

    async def register_agent(self, agent: Agent) -> None:
        """Add an agent, or replace its declaration and keep its cursor."""
        dispatcher = self._task.dispatcher
        check_reachable(check_agent(agent), dispatcher.reach)

        def register(batch: Batch) -> None:
            opening.register(batch, agent)
            batch.on_discard(dispatcher.host(agent))

        self._task.pinned |= delivery_of(agent) != "pull"
        await self._task.submit(register)

    async def retry(self, agent: str) -> None:
        """Have an agent that is backing off, or has given up, try again now."""
        agent = check_name(agent, "agent")

        def retry(batch: Batch) -> None:
            turns.retry(batch, agent)
            self._task.dispatcher.tell_again(agent)

        await self._task.submit(retry)

    async def catch_up(self) -> None:
        """Take in everything that other processes have been answered for."""
        await self._task.catch_up()

    async def drain(self, timeout: Duration | None = None) -> None:
        """Wait until nobody is owed anything, or the run has ended.

        Raises AgentFailedError if an agent gives up, and TimeoutError after `timeout`.
        """
        seconds = check_timeout(timeout)
        self._refuse_inside_turn("drain")
        task = self._task
        hurried = isinstance(task.clock, SteppedClock)
        task.dispatcher.skips_backoff += hurried
        task.dispatcher.reconsider_waiting()
        try:
            drained = await task.until(self._drained, seconds, confirm_head)
        finally:
            task.dispatcher.skips_backoff -= hurried
        if drained is None:
            owed = listing(task.batch.agenda.debts())
            raise TimeoutError(f"after {seconds:g} s, these agents are still owed writes: {owed}")

    async def settle(self) -> RunOutcome | None:
        """Drain, then end the run without waiting out `idle`. None: it must go on."""
        self._refuse_inside_turn("settle")
        batch = self._task.batch
        if self.outcome() is None and (missing := ending.missing_judges(batch)):
            raise MissingRulesError(
                f"this process cannot settle the run on board {batch.board_id!r} without its "
                f"{' and '.join(missing)}; pass that when attaching, or abort"
            )
        while True:
            await self.drain()
            if await self._task.submit(ending.settle_if_drained):
                return self.outcome()

    async def abort(self, reason: str) -> RunOutcome:
        """End the run now. Returns its outcome, which is another if it had already ended."""
        if not isinstance(reason, str):
            raise ArgumentTypeError(f"reason must be a string, not {type(reason).__name__}")
        await self._task.submit(ending.close, ("Aborted", loggable(reason)))
        return cast(RunOutcome, self.outcome())

    async def wait_closed(self, timeout: Duration | None = None) -> RunOutcome | None:
        """The run's outcome once it has one, or None after `timeout`."""
        seconds = check_timeout(timeout)
        return self.outcome() or await self._task.until(self.outcome, seconds)

    def outcome(self) -> RunOutcome | None:
        """How this model's run ended, or None while it is open."""
        return self._task.batch.run.outcome_at(self._task.log.state.committed)

    def _drained(self) -> bool | None:
        task = self._task
        debts = task.batch.agenda.debts()
        if task.batch.run.closed is not None or not debts:
            return True
        for name, debt in debts.items():
            if debt.gave_up:
                error = AgentFailedError(name, task.batch.agenda.failed()[name])
                raise error from task.dispatcher.attempts.errors.get(name)
        return None

    def _board(self, name: str, what: str) -> LocalBoard:
        name = check_name(name, what)
        return LocalBoard(self._task, name, self._turn_of(name))

    def _turn_of(self, agent: str) -> turns.Turn | None:
        attempt = self._task.dispatcher.attempts.current()
        return attempt.turn if attempt and attempt.agent.name == agent else None

    def _refuse_inside_turn(self, call: str) -> None:
        if attempt := self._task.dispatcher.attempts.current():
            raise InsideTurnError(
                f"agent {attempt.agent.name!r} called {call} inside its turn, which would wait "
                "for that very turn; return from the handler instead"
            )


@dataclass(frozen=True, eq=False)
class Model:
    """One process's handle on one run of a board."""

    board_id: str
    reader: BoardReader
    control: Control


def task_of(model: Model) -> "ControlTask":
    return model.control._task
