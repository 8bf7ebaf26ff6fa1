"""One orchestrator at a time: a claim on the board, which fences all that it commits."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

from blackboard.control.model import Model
from blackboard.core.commands import Command, Fence
from blackboard.core.errors import BlackboardError, RunClosedError, StoreUnavailableError
from blackboard.core.results import Rejected, RejectionCause, explain_refusal
from blackboard.plans.layout import ORCHESTRATOR, STATUS, WATCHER

RENEWALS_PER_LEASE = 3


class SupersededError(BlackboardError):
    """Another orchestrator moved the plan on while this one's claim had lapsed."""


class Tenure:
    def __init__(self, model: Model, lease: timedelta) -> None:
        self._model = model
        self._board = model.control.as_agent(ORCHESTRATOR)
        self._keys = self._board.keys(STATUS)
        self._lease = lease
        self._token: int | None = None

    async def acquire(self) -> None:
        """Wait out any other orchestrator's claim."""
        while True:
            seen = self._model.reader.sequence
            claimed = await self._keys.claim(ORCHESTRATOR, self._lease)
            if not isinstance(claimed, Rejected):
                self._token = claimed
                return
            if claimed.cause is not RejectionCause.CLAIMED:
                raise _error_for(claimed)
            while self._model.reader.keys(STATUS).claimed_by(ORCHESTRATOR):
                if self._model.control.outcome():
                    break
                note = await self._model.control.as_agent(WATCHER).next_notification(seen)
                seen = note.to_sequence if note else seen

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(self._lease.total_seconds() / RENEWALS_PER_LEASE)
            if self._token is not None:
                with suppress(StoreUnavailableError):
                    await self._keys.renew(ORCHESTRATOR, self._token, self._lease)

    async def release(self) -> None:
        token, self._token = self._token, None
        if token is not None:
            await self._keys.release(ORCHESTRATOR, token)

    async def commit(self, writer: str, make: Callable[[], Sequence[Command]]) -> bool:
        """Commit what `make` gives, if anything. If the claim had lapsed, claim and ask again."""
        while commands := make():
            fence = Fence(STATUS, ORCHESTRATOR, self._token or 1)
            result = await self._model.control.commit([fence, *commands], writer=writer)
            if isinstance(result, list):
                return True
            if not isinstance(result, Rejected):
                raise SupersededError("another orchestrator has taken over this plan")
            if result.cause is not RejectionCause.STALE:
                raise _error_for(result)
            await self.acquire()
        return False


def _error_for(refusal: Rejected) -> BlackboardError:
    if refusal.cause is RejectionCause.RUN_CLOSED:
        return RunClosedError(refusal.reason)
    return BlackboardError(f"the board refused the orchestrator ({explain_refusal(refusal)})")
