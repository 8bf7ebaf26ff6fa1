"""Store doubles for tests that need an append to wait, fail or be counted."""

import asyncio
from collections import deque

from blackboard import InMemoryStore, StoreUnavailableError


class FaultyStore(InMemoryStore):
    """An in-memory store whose appends can be held, failed and counted.

    It has no patience with outages, so one StoreUnavailableError reaches the writer.
    """

    def __init__(self, outage_timeout=0):
        super().__init__()
        self.outage_timeout = outage_timeout
        self.landed = []
        """Every commit that was appended, in order."""
        self.deaf = False
        """While true, no model hears of another's commits."""
        self._faults = deque()
        self._gate = asyncio.Event()
        self._gate.set()
        self._held = asyncio.Event()

    def hold(self):
        """Make appends wait until `let_go`."""
        self._gate.clear()
        self._held.clear()

    async def holding(self):
        """Wait until an append is being held."""
        async with asyncio.timeout(5):
            await self._held.wait()

    def let_go(self):
        self._gate.set()

    def fail_next(self, error=None, *, after_landing=False):
        """Make one more append raise: by default, as a database that is away does."""
        error = error or StoreUnavailableError("the database is away", after_landing)
        self._faults.append((error, after_landing))

    def announce(self, incarnation, head):
        if not self.deaf:
            super().announce(incarnation, head)

    async def append(self, incarnation, commit):
        if not self._gate.is_set():
            self._held.set()
            await self._gate.wait()
        error, after_landing = self._faults.popleft() if self._faults else (None, False)
        if error is not None and not after_landing:
            raise error
        appended = await super().append(incarnation, commit)
        if appended:
            self.landed.append(commit)
        if error is not None:
            raise error
        return appended
