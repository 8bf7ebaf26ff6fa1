"""A board's events as they happened, and then as they happen."""

import asyncio
from collections.abc import AsyncGenerator

from blackboard.core.arguments import check_integer
from blackboard.core.events import Event, decode_public_events
from blackboard.history.log import LogCursor
from blackboard.history.replay import require_events
from blackboard.stores.base import Store, opened


async def follow(
    store: Store,
    board_id: str,
    from_sequence: int = 0,
    until_closed: bool = False,
    *,
    live: bool = True,
) -> AsyncGenerator[Event, None]:
    """Every event from `from_sequence` on, past then live, holding one page at a time.

    `until_closed` stops once the latest run has ended. `live=False` stops at the present head.
    """
    check_integer(from_sequence, "from_sequence")
    async with opened(store, create=False):
        log = await LogCursor.open(store, board_id)
        news = asyncio.Event()
        unwatch = store.watch(log.incarnation, lambda head: news.set())
        try:
            await log.seek(from_sequence)
            require_events(log)
            while True:
                news.clear()
                page = await log.next_page()
                for commit in page.commits:
                    for event in log.step(commit, decode_public_events):
                        if event.sequence >= from_sequence:
                            yield event
                    ended = until_closed and not commit.is_open
                    if log.sequence >= log.head and (ended or not live):
                        return
                await (news.wait() if log.sequence >= page.head else asyncio.sleep(0))
        finally:
            unwatch()
