"""Pushing notifications to agents' addresses."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from itertools import count
from typing import TypeAlias

import httpx2
import msgspec

from blackboard.control.attempts import UndeliverableError
from blackboard.core.agents import Notification
from blackboard.core.arguments import Duration, check_duration
from blackboard.http.retries import LONGEST_PAUSE_SECONDS, is_passing, pause_after, shared_tls

logger = logging.getLogger("blackboard")

Headers: TypeAlias = Mapping[str, str]
HeaderSource: TypeAlias = Headers | Callable[[str, Notification], Headers | Awaitable[Headers]]


class HttpNotifier:
    """A `reach` that posts each notification, trying again for as long as the run lasts.

    `headers` may be a function of the address and notification, asked anew for each try. A
    `client` that you pass keeps connections alive between notifications, and is never closed.
    """

    def __init__(
        self,
        *,
        headers: HeaderSource | None = None,
        timeout: Duration = 10,
        client: httpx2.AsyncClient | None = None,
    ) -> None:
        self._headers = headers or {}
        self._timeout = check_duration(timeout, "timeout", positive=True).total_seconds()
        self._client = client

    async def __call__(self, address: str, note: Notification) -> None:
        # Addresses can hold secrets and errors go into the log, so no message quotes one.
        for failures in count(1):
            retry_after = None
            try:
                response = await self._post(address, note)
            except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, httpx2.LocalProtocolError):
                raise UndeliverableError("its address or headers are not valid HTTP") from None
            except (httpx2.TransportError, TimeoutError) as error:
                why = type(error).__name__
            else:
                if response.is_success:
                    return
                why = f"HTTP {response.status_code}"
                if not is_passing(response.status_code):
                    raise UndeliverableError(f"its address answered {why}")
                retry_after = response.headers.get("retry-after")
            if failures == 1:
                logger.warning(
                    "cannot notify agent %r of board %r yet: %s", note.agent, note.board_id, why
                )
            await asyncio.sleep(pause_after(failures, retry_after, LONGEST_PAUSE_SECONDS))

    async def _post(self, address: str, note: Notification) -> httpx2.Response:
        found = self._headers(address, note) if callable(self._headers) else self._headers
        extra = await found if inspect.isawaitable(found) else found
        body = {**msgspec.structs.asdict(note), "regions": sorted(note.regions)}
        async with (
            asyncio.timeout(self._timeout),
            nullcontext(self._client)
            if self._client
            else httpx2.AsyncClient(verify=shared_tls()) as client,
            client.stream("POST", address, json=body, headers=extra, timeout=None) as response,
        ):
            if response.headers.get("content-length") == "0" or response.status_code == 204:
                await response.aread()
            return response
