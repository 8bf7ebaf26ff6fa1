"""Time as a control task sees it."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol, runtime_checkable

from blackboard.core.errors import ArgumentTypeError
from blackboard.stores.base import Store

# The event loop's clock stands still while a machine sleeps, so long waits are cut up.
LONGEST_TIMER_SECONDS = 60.0


class Timer(Protocol):
    def cancel(self) -> None: ...


@runtime_checkable
class Clock(Protocol):
    """A source of time and timers."""

    def now(self) -> datetime:
        """The current time, with a time zone."""

    def call_at(self, when: datetime, callback: Callable[[], None]) -> Timer:
        """Call back on the event loop at that time. Calling back early is harmless."""


@runtime_checkable
class SteppedClock(Clock, Protocol):
    """A clock that moves by hand, and waits for control tasks between its steps."""

    def track(self, is_busy: Callable[[], bool]) -> Callable[[], None]:
        """Wait for this control task too, until the function returned is called."""


class StoreClock:
    """This machine's clock, corrected to the database server's."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def now(self) -> datetime:
        offset = self._store.clock_offset
        return datetime.now(UTC) + offset if offset else datetime.now(UTC)

    def call_at(self, when: datetime, callback: Callable[[], None]) -> Timer:
        delay = min((when - self.now()).total_seconds(), LONGEST_TIMER_SECONDS)
        return asyncio.get_running_loop().call_later(delay, callback)


def choose_clock(clock: Clock | None, store: Store) -> Clock:
    if clock is not None and not isinstance(clock, Clock):
        raise ArgumentTypeError(f"clock must be a Clock, not {clock!r:.200}")
    return clock or StoreClock(store)


class Alarm:
    """A board's time, and the one timer that wakes its control task."""

    def __init__(self, clock: Clock, ring: Callable[[], None]) -> None:
        self.due_at: datetime | None = None
        self._clock = clock
        self._ring = ring
        self._timer: Timer | None = None
        self._ahead = timedelta(0)

    def now(self, not_before: datetime) -> datetime:
        """The time, running on from `not_before` if the log is ahead of the clock.

        Merely standing still until the clock caught up would stop every lease and retry.
        """
        now = self._clock.now() + self._ahead if self._ahead else self._clock.now()
        if now >= not_before:
            return now
        self._ahead += not_before - now
        self.cancel()
        return not_before

    def ring_by(self, when: datetime) -> None:
        if self.due_at is None or when < self.due_at:
            self.cancel()
            self.due_at = when
            self._timer = self._clock.call_at(when - self._ahead, self._rang)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.due_at = None

    def _rang(self) -> None:
        self._timer = self.due_at = None
        self._ring()
