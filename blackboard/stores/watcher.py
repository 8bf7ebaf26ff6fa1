"""One poll per store that wakes everyone waiting on any of its logs."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import TypeAlias

from blackboard._support.tasks import stop
from blackboard.core.errors import StoreUnavailableError

logger = logging.getLogger("blackboard")

HeadCallback: TypeAlias = Callable[[int | None], None]
Tip: TypeAlias = tuple[int, bytes | None]
"""A log's last sequence, and its last digest if that is known."""
TipCallback: TypeAlias = Callable[[Tip], None]
Poll: TypeAlias = Callable[[Collection[int]], Awaitable[Mapping[int, Tip | None]]]


class Watcher:
    def __init__(self, poll: Poll) -> None:
        self._poll = poll
        self._callbacks: dict[int, list[HeadCallback]] = {}
        self._announced: dict[int, int | None] = {}
        self._tip_callbacks: dict[int, list[TipCallback]] = {}
        self._watched: frozenset[int] | None = None
        self._wanted: asyncio.Event | None = None
        self._task: asyncio.Task[None] | None = None

    def watch(
        self, incarnation: int, callback: HeadCallback, interval: float | None
    ) -> Callable[[], None]:
        self._callbacks.setdefault(incarnation, []).append(callback)
        self._watched = None
        if interval is not None:
            if self._wanted is None:
                self._wanted = asyncio.Event()
                self._task = asyncio.create_task(
                    self._keep_polling(interval, self._wanted),
                    name="blackboard watcher",
                    context=contextvars.Context(),
                )
            self._wanted.set()

        def unwatch() -> None:
            callbacks = self._callbacks.get(incarnation, [])
            if callback in callbacks:
                callbacks.remove(callback)
                if not callbacks:
                    del self._callbacks[incarnation]
                    self._announced.pop(incarnation, None)
                    self._watched = None

        return unwatch

    def watch_tip(self, incarnation: int, callback: TipCallback) -> Callable[[], None]:
        callbacks = self._tip_callbacks.setdefault(incarnation, [])
        callbacks.append(callback)

        def unwatch() -> None:
            callbacks.remove(callback)
            if not callbacks:
                del self._tip_callbacks[incarnation]

        return unwatch

    def announce(self, incarnation: int, head: int | None) -> None:
        if self._announced.get(incarnation, 0) != head and incarnation in self._callbacks:
            self._announced[incarnation] = head
            for callback in tuple(self._callbacks[incarnation]):
                callback(head)

    async def stop(self) -> None:
        task, self._task, self._wanted = self._task, None, None
        await stop(task)

    async def _keep_polling(self, interval: float, wanted: asyncio.Event) -> None:
        failing = False
        while await wanted.wait():
            await asyncio.sleep(interval)
            if self._watched is None:
                # The same object until the watched change, so a store can tell that at no cost.
                self._watched = frozenset(self._callbacks)
            if not self._watched:
                wanted.clear()
                continue
            try:
                tips = await self._poll(self._watched)
            except Exception as error:
                if not failing:
                    expected = isinstance(error, StoreUnavailableError)
                    logger.warning("cannot watch for writes: %s", error, exc_info=not expected)
                failing = True
                continue
            failing = False
            self._tell(tips)

    def _tell(self, tips: Mapping[int, Tip | None]) -> None:
        for incarnation, tip in tips.items():
            self.announce(incarnation, tip and tip[0])
            if tip is not None:
                for callback in tuple(self._tip_callbacks.get(incarnation, ())):
                    callback(tip)
