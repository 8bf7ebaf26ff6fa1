"""How many turns run at once in a host or a model, and whose."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeAlias

from blackboard.control.engine.clock import SteadyTime, Timer
from blackboard.core.limits import MAX_INTEGER

Holder: TypeAlias = Callable[[], None]
"""A board, known by the function that wakes it once it has been granted a slot."""

# One endless turn, or one that waits for another board's, must not stop every other.
LONGEST_HOLD_UP = timedelta(seconds=60)


class Slots:
    """A free slot goes to the waiting board that has the fewest.

    A turn that keeps being lost may be what kills the process, so it runs alone: the others
    finish first, and none starts meanwhile.
    """

    def __init__(self, time: SteadyTime, most: int | None = None) -> None:
        self._time = time
        self._most = MAX_INTEGER if most is None else most
        self._held: dict[Holder, int] = {}
        self._total = 0
        self._waiting: dict[Holder, None] = {}
        self._waiting_alone: dict[Holder, None] = {}
        # Granted and not yet taken, with whether it is to run alone. These count as held.
        self._granted: dict[Holder, bool] = {}
        self._is_exclusive = False
        self._timer: Timer | None = None

    def take(self, holder: Holder, alone: bool) -> bool:
        """False: the holder is woken when it may ask again, unless it withdraws."""
        is_free = not (alone or self._waiting or self._waiting_alone or self._is_exclusive)
        if is_free and holder not in self._granted and self._total < self._most:
            self._hold(holder)
            return True
        if self._granted.get(holder) == alone:
            del self._granted[holder]
            return True
        if alone:
            self._waiting_alone[holder] = None
            if holder in self._granted:
                self.give_back(holder, self._granted.pop(holder))
        else:
            self._waiting[holder] = None
        self._grant()
        return self._granted.get(holder) == alone and self.take(holder, alone)

    def give_back(self, holder: Holder, alone: bool) -> None:
        self._total -= 1
        if held := self._held.pop(holder) - 1:
            self._held[holder] = held
        if alone and self._is_exclusive:
            self._end_hold_up()
        elif self._waiting or self._waiting_alone:
            self._grant()

    def withdraw(self, holder: Holder, keeps_waiting: bool = False, alone: bool = False) -> None:
        """Return a grant that was not taken, and leave the lines that the holder does not need."""
        if not keeps_waiting:
            self._waiting.pop(holder, None)
        if not alone and holder in self._waiting_alone:
            del self._waiting_alone[holder]
            if not (self._waiting_alone or self._is_exclusive):
                self._end_hold_up()
        if holder in self._granted and not (alone if self._granted[holder] else keeps_waiting):
            self.give_back(holder, self._granted.pop(holder))

    def _grant(self, is_overdue: bool = False) -> None:
        if self._is_exclusive:
            return
        if self._waiting_alone:
            if self._total and not (is_overdue and self._total < self._most):
                self._timer = self._timer or self._after_hold_up(self._stop_waiting)
                return
            holder = next(iter(self._waiting_alone))
            del self._waiting_alone[holder]
            self._stop_timer()
            self._is_exclusive = True
            self._timer = self._after_hold_up(self._end_hold_up)
            self._give(holder, True)
            return
        while self._waiting and self._total < self._most:
            idle = (holder for holder in self._waiting if holder not in self._held)
            holder = next(idle, None) or min(self._waiting, key=self._held.__getitem__)
            del self._waiting[holder]
            self._give(holder, False)

    def _give(self, holder: Holder, alone: bool) -> None:
        if holder not in self._granted:
            self._hold(holder)
        self._granted[holder] = alone
        holder()

    def _hold(self, holder: Holder) -> None:
        self._total += 1
        self._held[holder] = self._held.get(holder, 0) + 1

    def _stop_waiting(self) -> None:
        self._timer = None
        self._grant(is_overdue=True)

    def _end_hold_up(self) -> None:
        self._stop_timer()
        self._is_exclusive = False
        self._grant()

    def _after_hold_up(self, callback: Callable[[], None]) -> Timer:
        return self._time.call_at(self._time.now() + LONGEST_HOLD_UP, callback)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
