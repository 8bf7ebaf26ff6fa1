"""Waiting for clean-up in a task that may itself be cancelled."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


async def complete(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, and only then let a cancellation of the caller through.

    An anyio shield does not stop `Task.cancel()`, and an anyio cancellation repeats until its
    scope is left, so this takes both guards.
    """
    task = asyncio.ensure_future(work)
    cancellation: asyncio.CancelledError | None = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation is not None:
        if not task.cancelled():
            task.exception()
        raise cancellation
    return task.result()


async def stop(task: "asyncio.Task[Any] | None") -> None:
    """Cancel a task of our own and wait until it is gone."""
    if task is not None:
        task.cancel()
        await asyncio.wait([task])
