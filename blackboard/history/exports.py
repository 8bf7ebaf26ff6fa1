"""A board as JSON Lines: a header, one event a line, and a trailer with their count and digest."""

from contextlib import aclosing
from hashlib import sha256

import msgspec
from msgspec import Struct

from blackboard.history.copying import groups_through
from blackboard.history.files import File, writing
from blackboard.history.log import LogCursor
from blackboard.history.replay import Progress, check_bound
from blackboard.stores.base import FORMAT_VERSION, Store, opened

_encode_lines = msgspec.json.Encoder().encode_lines


class ExportHeader(Struct, tag=True):
    format: int
    board_id: str


class ExportTrailer(Struct, tag=True):
    count: int
    sha256: str
    """Of the event lines in UTF-8, each ended by one line feed."""


async def export_board(
    store: Store,
    board_id: str,
    destination: File,
    to_sequence: int | None = None,
    *,
    progress: Progress | None = None,
) -> int:
    """Write a board to a path or binary file, and return how many events that was.

    With `to_sequence` it stops at the end of the atomic group that holds that event.
    """
    bound = check_bound(to_sequence)
    digest = sha256()
    count = 0
    async with opened(store, create=False):
        log = await LogCursor.open(store, board_id)
        async with (
            writing(destination) as write,
            aclosing(groups_through(log, bound, progress)) as pages,
        ):
            async for page in pages:
                if not count:
                    await write(_encode_lines([ExportHeader(FORMAT_VERSION, log.board_id)]))
                lines = _encode_lines(page)
                digest.update(lines)
                count += len(page)
                await write(lines)
            await write(_encode_lines([ExportTrailer(count, digest.hexdigest())]))
    return count
