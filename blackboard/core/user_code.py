"""Calling the application's functions."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVar, cast

from blackboard.core.errors import describe

T = TypeVar("T")


def call_user(function: Callable[..., T], *arguments: object) -> T:
    """Call the application's synchronous code, so that whatever it raises is an ordinary error.

    A stray CancelledError would stop the control task, and no future can carry StopIteration.
    """
    try:
        return function(*arguments)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise
        name = getattr(function, "__name__", "a function")
        raise RuntimeError(f"{name} raised {describe(error)}") from error


async def awaited(answer: T | Awaitable[T]) -> T:
    """The answer of a function that may be plain or async."""
    return cast(T, await answer if inspect.isawaitable(answer) else answer)
