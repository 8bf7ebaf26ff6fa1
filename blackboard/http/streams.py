"""Server-sent events: bounded in number, and ended when the client or the server leaves."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeAlias

import msgspec
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from blackboard.core.limits import MAX_INTEGER
from blackboard.http.errors import RemoteError, answer_for

logger = logging.getLogger("blackboard")

PING_SECONDS = 10
SEND_TIMEOUT_SECONDS = 60

Messages: TypeAlias = AsyncGenerator[bytes, None]


def message(kind: str, data: object, position: int | None = None) -> bytes:
    """One event. Compact JSON has no line break, so its data is always one line."""
    resume = b"" if position is None else b"id: %d\n" % position
    return b"event: %b\n%bdata: %b\n\n" % (kind.encode(), resume, msgspec.json.encode(data))


def last_event_id(request: Request) -> int | None:
    given = request.headers.get("last-event-id")
    if not given:
        return None
    if not (given.isascii() and given.isdecimal() and len(given) < 20 and int(given) < MAX_INTEGER):
        raise RemoteError(400, "bad_query", "Last-Event-ID must be a sequence")
    return int(given)


class Streams:
    def __init__(self, most: int) -> None:
        self.open = 0
        self._most = most

    def respond(self, messages: Messages, board_id: str) -> Response:
        if self.open >= self._most:
            raise RemoteError(429, "too_many_streams", f"this server has {self._most} streams open")
        return _Stream(self, _with_errors(messages, board_id))


class _Stream(EventSourceResponse):
    def __init__(self, streams: Streams, messages: Messages) -> None:
        super().__init__(messages, ping=PING_SECONDS, send_timeout=SEND_TIMEOUT_SECONDS)
        self._streams = streams
        self._messages = messages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._streams.open += 1
        try:
            await super().__call__(scope, receive, send)
        except* TimeoutError:
            pass  # The client has stopped reading.
        finally:
            self._streams.open -= 1
            await self._messages.aclose()


async def _with_errors(messages: Messages, board_id: str) -> Messages:
    """The status line has gone, so a failure becomes the stream's last event."""
    async with aclosing(messages):
        try:
            async for each in messages:
                yield each
        except Exception as error:
            status, body = answer_for(error, board_id, has_body=False)
            if status == 500:
                logger.error("a stream of board %r failed", board_id, exc_info=error)
            yield message("error", {"status": status, **msgspec.structs.asdict(body)})
