"""Finding the boards that need a control task and have none."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

from blackboard.control.clock import Clock
from blackboard.control.residents import Residents
from blackboard.core.decide.ending import fixed_deadline
from blackboard.core.errors import (
    BoardDeletedError,
    StoreUnavailableError,
    UnknownBoardError,
    describe,
)
from blackboard.history.boards import stored_boards
from blackboard.history.commits import to_microseconds
from blackboard.stores.base import Store, StoredBoard
from blackboard.tasks import Chores

logger = logging.getLogger("blackboard")

MOST_BOARDS_OPENING = 16
SLOT_SECONDS = 5.0
FIRST_PAUSE = timedelta(seconds=30)
LONGEST_PAUSE = timedelta(minutes=10)


class Sweeper:
    """Each commit says when its run next needs attention, so a sweep reads no log to find out."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        residents: Residents,
        resume: Callable[[str], Awaitable[object]],
        interval: timedelta,
        keep_idle: timedelta,
    ) -> None:
        self._store = store
        self._clock = clock
        self._residents = residents
        self._resume = resume
        self._interval = interval
        self._keep_idle = keep_idle
        self._chores = Chores("blackboard sweep")
        self._slots = asyncio.Semaphore(MOST_BOARDS_OPENING)
        self._time_to_sweep = asyncio.Event()
        self._resuming: set[int] = set()
        # Boards that stay due though nothing can be done here: the head seen, and when to look.
        self._passed_over: dict[int, tuple[int, datetime | None]] = {}
        # Boards that could not be resumed: the last pause, and when it ends.
        self._failed: dict[int, tuple[timedelta, datetime]] = {}

    def start(self) -> None:
        self._time_to_sweep.set()
        self._chores.start(self._keep_sweeping())

    async def stop(self) -> None:
        await self._chores.stop()

    def is_busy(self) -> bool:
        return self._time_to_sweep.is_set() or bool(self._resuming)

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._sweep()
            except Exception as error:
                logger.warning("cannot look for boards that are due: %s", describe(error))
            self._time_to_sweep.clear()
            timer = self._clock.call_at(self._clock.now() + self._interval, self._time_to_sweep.set)
            try:
                await self._time_to_sweep.wait()
            finally:
                timer.cancel()

    async def _sweep(self) -> None:
        now = self._clock.now()
        due = {
            board.incarnation: board
            async for board in stored_boards(self._store, due_by_us=to_microseconds(now))
        }
        for task in await self._residents.retire(self._keep_idle, self._interval, due):
            if task.batch.run.closed is None:
                look_at = fixed_deadline(task.batch)
                self._passed_over[task.log.incarnation] = task.log.sequence, look_at
        self._passed_over = {
            incarnation: (head, look_at)
            for incarnation, (head, look_at) in self._passed_over.items()
            if incarnation in due
            and due[incarnation].head == head
            and (look_at is None or look_at > now)
        }
        self._failed = {key: pause for key, pause in self._failed.items() if key in due}
        for incarnation, board in due.items():
            if not (
                incarnation in self._passed_over
                or (incarnation in self._failed and self._failed[incarnation][1] > now)
                or incarnation in self._resuming
                or self._residents.is_following(board.board_id, incarnation)
            ):
                self._resuming.add(incarnation)
                self._chores.start(self._attend(board))

    async def _attend(self, board: StoredBoard) -> None:
        async with self._slots:
            # Boards whose `rules` never answer must not keep every slot.
            await asyncio.wait([self._chores.start(self._try(board))], timeout=SLOT_SECONDS)

    async def _try(self, board: StoredBoard) -> None:
        try:
            await self._resume(board.board_id)
        except Exception as error:
            # A board deleted since the sweep is no fault, and is never seen a second time.
            gone = isinstance(error, UnknownBoardError | BoardDeletedError)
            if not gone or board.incarnation in self._failed:
                logger.warning("cannot resume board %r: %r", board.board_id, describe(error))
            if not isinstance(error, StoreUnavailableError):
                self._pause(board.incarnation)
        else:
            self._failed.pop(board.incarnation, None)
        finally:
            self._resuming.discard(board.incarnation)

    def _pause(self, incarnation: int) -> None:
        last = self._failed.get(incarnation)
        pause = FIRST_PAUSE if last is None else min(2 * last[0], LONGEST_PAUSE)
        self._failed[incarnation] = pause, self._clock.now() + pause
