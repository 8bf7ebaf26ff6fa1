"""A board rebuilt from its log."""

from blackboard.core.arguments import check_integer
from blackboard.core.limits import MAX_INTEGER
from blackboard.core.reader import BoardReader
from blackboard.history.log import FoldedLog
from blackboard.stores.base import Store, opened


async def replay(store: Store, board_id: str, to_sequence: int | None = None) -> BoardReader:
    """The board as it is now, or as it stood at `to_sequence`. Runs no user code."""
    bound = MAX_INTEGER if to_sequence is None else check_integer(to_sequence, "to_sequence")
    async with opened(store, create=False):
        log = await FoldedLog.open(store, board_id)
        await log.catch_up(bound)
    return BoardReader(log.state).at(bound)
