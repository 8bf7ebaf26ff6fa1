"""A board rebuilt from its log."""

from collections.abc import Callable
from contextlib import aclosing
from datetime import datetime
from typing import TypeAlias

from blackboard.core.arguments import check_instant, check_integer
from blackboard.core.limits import MAX_INTEGER
from blackboard.core.state.reader import BoardReader
from blackboard.history.unfinished import BlankingFold
from blackboard.log.cursor import FoldedLog, LogCursor, require_events
from blackboard.stores.base import Store, opened

Progress: TypeAlias = Callable[[int, int], object]


async def replay(
    store: Store,
    board_id: str,
    to_sequence: int | None = None,
    *,
    to_time: datetime | None = None,
    progress: Progress | None = None,
) -> BoardReader:
    """The board as it is now, or as it stood at a sequence or an instant. Runs no user code.

    `progress(done, total)` is told of the events read so far.
    """
    bound = check_bound(to_sequence, minimum=0)
    instant = None if to_time is None else check_instant(to_time, "to_time")
    async with opened(store, create=False):
        log = await BlankingFold.open(store, board_id)
        log.sheds = True
        return await fold_through(log, bound, instant, progress)


def check_bound(to_sequence: int | None, minimum: int = 1) -> int:
    if to_sequence is None:
        return MAX_INTEGER
    return check_integer(to_sequence, "to_sequence", minimum)


def report_progress(progress: Progress | None, log: LogCursor, bound: int = MAX_INTEGER) -> None:
    if progress is not None:
        progress(log.sequence, max(log.sequence, min(log.head, bound)))


async def fold_through(
    log: FoldedLog, bound: int, instant: datetime | None, progress: Progress | None
) -> BoardReader:
    """Reads no commit past the bound, so what precedes a damaged one can be replayed."""
    reader = BoardReader(log.state)
    async with aclosing(log.pages()) as pages:
        async for commits in pages:
            for commit in commits:
                events = log.fold(commit)
                if instant is not None and events[-1].at > instant:
                    too_late = next(event for event in events if event.at > instant)
                    bound = min(bound, too_late.sequence - 1)
                if log.sequence >= bound:
                    return reader.at(bound)
            report_progress(progress, log, bound)
    require_events(log)
    if log.unapplied:
        await log.refold()
    return reader.at(bound)
