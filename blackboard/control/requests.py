"""What callers are waiting for: the answer to a decision, or for something to become true."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, TypeVar

from msgspec import Struct

from blackboard.core.limits import MAX_GROUP_BYTES

T = TypeVar("T")

MAX_BATCH_REQUESTS = 2_048


class Request(Struct):
    decision: Callable[..., Any]
    arguments: tuple[Any, ...]
    size_bytes: int
    answer: "asyncio.Future[Any]"
    trace: str | None = None
    result: Any = None
    error: Exception | None = None


class RequestQueue(deque[Request]):
    """Requests in the order they were made. Each caller waits on its own until it is answered."""

    def take(self) -> list[Request]:
        """As many as fit in one commit, less those whose caller has stopped waiting."""
        taken: list[Request] = []
        room = MAX_GROUP_BYTES
        while self and len(taken) < MAX_BATCH_REQUESTS:
            request = self.popleft()
            if request.answer.done():
                continue
            room -= request.size_bytes
            if room < 0 and taken:
                self.appendleft(request)
                break
            taken.append(request)
        return taken

    def put_back(self, requests: list[Request]) -> None:
        self.extendleft(reversed(requests))


def answer_all(requests: list[Request]) -> None:
    for request in requests:
        answer = request.answer
        if answer.done():
            continue
        if request.error is None:
            answer.set_result(request.result)
        else:
            answer.set_exception(request.error)


def fail_all(answers: Iterable["asyncio.Future[Any]"], error: Exception) -> None:
    for answer in answers:
        if not answer.done():
            answer.set_exception(fresh(error))


def fresh(error: Exception) -> Exception:
    """A copy to raise, so that callers do not pile their tracebacks on one object."""
    again = copy(error)
    again.__cause__ = error.__cause__
    return again


class Conditions(dict["asyncio.Future[Any]", Callable[[], Any]]):
    """Looked at between commits, the one moment at which all the state is committed."""

    def __init__(self, poke: Callable[[], None]) -> None:
        self._poke = poke
        self._overdue: set[asyncio.Future[Any]] = set()

    async def wait(self, condition: Callable[[], T | None], deadline: float | None) -> T | None:
        """The condition's answer, or None if it still has none at a look after the deadline."""
        loop = asyncio.get_running_loop()
        met: asyncio.Future[T | None] = loop.create_future()
        self[met] = condition
        timer = None if deadline is None else loop.call_at(deadline, self._expire, met)
        self._poke()
        try:
            return await met
        finally:
            del self[met]
            self._overdue.discard(met)
            if timer is not None:
                timer.cancel()

    def review(self) -> None:
        for met, condition in self.items():
            if not met.done():
                try:
                    result = condition()
                    if result is not None or met in self._overdue:
                        met.set_result(result)
                except Exception as error:
                    met.set_exception(error)

    def _expire(self, met: "asyncio.Future[Any]") -> None:
        self._overdue.add(met)
        self._poke()
