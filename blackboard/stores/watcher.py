"""One poll per store that wakes everyone waiting on any of its logs."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import TypeAlias

from blackboard.core.errors import StoreUnavailableError
from blackboard.tasks import stop

logger = logging.getLogger("blackboard")

HeadCallback: TypeAlias = Callable[[int | None], None]
Poll: TypeAlias = Callable[[Collection[int]], Awaitable[dict[int, int] | None]]


class Watcher:
    def __init__(self, poll: Poll) -> None:
        self._poll = poll
        self._callbacks: dict[int, list[HeadCallback]] = {}
        self._announced: dict[int, int | None] = {}
        self._wanted: asyncio.Event | None = None
        self._task: asyncio.Task[None] | None = None

    def watch(
        self, incarnation: int, callback: HeadCallback, interval: float | None
    ) -> Callable[[], None]:
        self._callbacks.setdefault(incarnation, []).append(callback)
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

        return unwatch

    def announce(self, incarnation: int, head: int | None) -> None:
        callbacks = self._callbacks.get(incarnation)
        if callbacks and self._announced.get(incarnation, 0) != head:
            self._announced[incarnation] = head
            for callback in tuple(callbacks):
                callback(head)

    async def stop(self) -> None:
        task, self._task, self._wanted = self._task, None, None
        await stop(task)

    async def _keep_polling(self, interval: float, wanted: asyncio.Event) -> None:
        failing = False
        while await wanted.wait():
            await asyncio.sleep(interval)
            watched = list(self._callbacks)
            if not watched:
                wanted.clear()
                continue
            try:
                heads = await self._poll(watched)
            except Exception as error:
                if not failing:
                    expected = isinstance(error, StoreUnavailableError)
                    logger.warning("cannot watch for writes: %s", error, exc_info=not expected)
                failing = True
                continue
            failing = False
            if heads is not None:
                for incarnation in watched:
                    self.announce(incarnation, heads.get(incarnation))
