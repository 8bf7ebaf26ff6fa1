"""Taking turns against a server: lease, run, renew, report."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from blackboard.control.attempts import call_handler
from blackboard.control.dispatcher import RENEWALS_PER_LEASE
from blackboard.core.agents import TurnHandler
from blackboard.core.commands import Group
from blackboard.core.decide.turns import Turn, failure_in
from blackboard.core.errors import BlackboardError, StoreUnavailableError, describe
from blackboard.http import wire
from blackboard.http.connection import Connection, decode
from blackboard.http.remote_board import RemoteBoard, post_commands
from blackboard.tasks import complete, stop

T = TypeVar("T")

logger = logging.getLogger("blackboard")

RELEASE_SECONDS = 2.0
PAUSE_AFTER_OUTAGE_SECONDS = 0.2


async def insist(request: Callable[[], Awaitable[T]]) -> T:
    """A serving agent outlasts any outage, and keeps a result rather than work it out again."""
    reported = False
    while True:
        try:
            return await request()
        except StoreUnavailableError as error:
            if not reported:
                logger.warning("%s; still trying", error)
            reported = True
            await asyncio.sleep(PAUSE_AFTER_OUTAGE_SECONDS)


async def take_turns(board: RemoteBoard, connection: Connection, handler: TurnHandler) -> None:
    """Return when the run has ended."""
    start = partial(connection.request, "POST", "/turns", body=wire.AgentBody(agent=board.agent))
    while True:
        response = await insist(start)
        if response.status_code == 201:
            await _RemoteTurn(connection, decode(response, wire.TurnAnswer)).take(handler)
        elif await insist(board.next_notification) is None:
            return


class _RemoteTurn:
    def __init__(self, connection: Connection, started: wire.TurnAnswer) -> None:
        note = self._note = started.notification
        self._connection = connection
        self._started = started
        self._path = f"/turns/{started.turn}"
        self._body = wire.TurnBody(note.from_sequence, note.to_sequence, agent=note.agent)

    async def take(self, handler: TurnHandler) -> None:
        note, sequence = self._note, self._started.turn
        board = RemoteBoard(self._connection, note.board_id, note.agent, sequence)
        work = asyncio.create_task(call_handler(handler, board, Turn(sequence, note)))
        renewals = asyncio.create_task(self._renew_until_closed())
        try:
            done, _ = await asyncio.wait(
                [work, renewals], timeout=self._started.timeout, return_when="FIRST_COMPLETED"
            )
            if work in done:
                await self._report(work)
            elif renewals in done:
                renewals.result()
            else:
                work.cancel()
                limit = self._started.timeout
                await self._fail(TimeoutError(f"it took longer than its timeout of {limit:g} s"))
        except asyncio.CancelledError:
            await complete(self._release(work))
            raise
        finally:
            await complete(stop(renewals))
            await stop(work)
            if not work.cancelled():
                work.exception()

    async def _renew_until_closed(self) -> None:
        renew = partial(self._connection.request, "POST", f"{self._path}/renewal", body=self._body)
        while True:
            await asyncio.sleep(self._started.lease / RENEWALS_PER_LEASE)
            if decode(await insist(renew), wire.RenewalAnswer).run_closed:
                return

    async def _report(self, work: "asyncio.Task[Group]") -> None:
        error = asyncio.CancelledError() if work.cancelled() else work.exception()
        if error is not None:
            await self._fail(error)
            return
        note = self._note
        commands = [wire.body_of(step) for step in work.result().steps]
        body = wire.ResultBody(note.from_sequence, note.to_sequence, commands, agent=note.agent)
        try:
            result = await insist(
                partial(post_commands, self._connection, f"{self._path}/result", body)
            )
        except BlackboardError as refused:
            # Harmless if the server has already counted it, as the lease is then gone.
            await self._fail(refused)
        else:
            if why := failure_in(result):
                self._log_failure(why, None)

    async def _fail(self, error: BaseException) -> None:
        self._log_failure(describe(error), error)
        note = self._note
        body = wire.FailureBody(
            note.from_sequence, note.to_sequence, describe(error), agent=note.agent
        )
        await insist(partial(self._connection.request, "POST", f"{self._path}/failure", body=body))

    async def _release(self, work: "asyncio.Task[Group]") -> None:
        work.cancel()
        with suppress(BlackboardError, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                await self._connection.request("POST", f"{self._path}/release", body=self._body)

    def _log_failure(self, why: str, error: BaseException | None) -> None:
        note = self._note
        logger.warning(
            "a turn of agent %r on board %r failed: %r",
            note.agent,
            note.board_id,
            why,
            exc_info=error,
        )
