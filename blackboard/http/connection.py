"""A client's requests and streams, sent again until the server answers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from blackboard.core.errors import ArgumentError, DetachedError, StoreUnavailableError
from blackboard.core.limits import MAX_COMMIT_BYTES
from blackboard.http.errors import RemoteError, exception_for
from blackboard.http.retries import is_passing, pause_after, shared_tls
from blackboard.http.wire import ErrorAnswer

# Longer than a server takes to give up on its store, so that its own answer arrives.
ANSWER_TIMEOUT = httpx2.Timeout(45, connect=5, pool=None)
# A stream is pinged every ten seconds.
STREAM_TIMEOUT = httpx2.Timeout(35, connect=5, pool=None)
LONGEST_PAUSE_SECONDS = 2.0

_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout)


def segment(name: str) -> str:
    """A name as one step of a path. Bare dots would be read as "here" and "up"."""
    return quote(name, safe="") if name.strip(".") else "%2E" * len(name)


class _Patience:
    def __init__(self, place: str, seconds: float) -> None:
        self._place = place
        self._seconds = seconds
        self._in_doubt = False
        self._failures = 0
        self._deadline = 0.0

    async def pause(self, why: str, in_doubt: bool, retry_after: str | None = None) -> None:
        if not self._failures:
            self._deadline = time.monotonic() + self._seconds
        self._failures += 1
        self._in_doubt |= in_doubt
        left = self._deadline - time.monotonic()
        if left <= 0:
            fate = "may have landed" if self._in_doubt else "did not land"
            raise StoreUnavailableError(
                f"cannot reach {self._place}: {why} (tried for {self._seconds:g} s); "
                f"the request {fate}",
                self._in_doubt,
            )
        pause = pause_after(self._failures, retry_after, LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(min(pause, left))

    async def pause_after(self, response: httpx2.Response) -> None:
        """Wait out an answer that may pass; raise what any other stands for."""
        status, body = response.status_code, _error_in(response)
        if not is_passing(status) or body.error == "server_error":
            raise exception_for(status, body)
        in_doubt = body.may_have_landed if body.error == "unavailable" else status >= 500
        await self.pause(body.detail, in_doubt, response.headers.get("retry-after"))

    def renew(self) -> None:
        self._failures = 0


class Connection:
    def __init__(
        self,
        base_url: str,
        board_id: str,
        headers: Mapping[str, str],
        http_client: httpx2.AsyncClient | None,
        outage_timeout: float,
    ) -> None:
        try:
            url = httpx2.URL(base_url.strip())
        except (httpx2.InvalidURL, AttributeError):
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
            raise ArgumentError("base_url must be like http://host:port or https://host/prefix")
        self.place = f"{url.scheme}://{url.netloc.decode()}"
        self._prefix = f"{str(url).rstrip('/')}/boards/{segment(board_id)}"
        self._headers = {"content-type": "application/json", **headers}
        self._owns_client = http_client is None
        self._client = http_client or httpx2.AsyncClient(
            verify=shared_tls(), limits=httpx2.Limits(max_connections=None)
        )
        self._outage_timeout = outage_timeout

    async def close(self) -> None:
        if self._owns_client:
            await self._client.aclose()

    async def request(
        self, method: str, path: str, *, query: Mapping[str, Any] | None = None, body: object = None
    ) -> httpx2.Response:
        """A success, or a refusal of a write. Anything else is raised."""
        content = None if body is None else msgspec.json.encode(body)
        patience = _Patience(self.place, self._outage_timeout)
        while True:
            self._require_open()
            try:
                response = await self._client.request(
                    method,
                    self._prefix + path,
                    params=_present(query or {}),
                    content=content,
                    headers=self._headers,
                    timeout=ANSWER_TIMEOUT,
                )
            except httpx2.TransportError as error:
                sent = method != "GET" and not isinstance(error, _NEVER_SENT)
                await patience.pause(_describe(error), sent)
                continue
            if response.is_success or _is_refusal(response):
                return response
            await patience.pause_after(response)

    async def events(
        self, path: str, query: Callable[[], Mapping[str, Any]]
    ) -> AsyncGenerator[tuple[str, str], None]:
        """Each event's kind and data. After a break it connects again, with a new `query()`."""
        patience = _Patience(self.place, self._outage_timeout)
        while True:
            self._require_open()
            try:
                async with self._client.sse(
                    self._prefix + path,
                    params=_present(query()),
                    headers=self._headers,
                    timeout=STREAM_TIMEOUT,
                    max_event_size=MAX_COMMIT_BYTES,
                ) as source:
                    if not source.response.is_success:
                        await source.response.aread()
                        await patience.pause_after(source.response)
                        continue
                    patience.renew()
                    async for event in source:
                        if event.event == "error":
                            status = msgspec.json.decode(event.data)["status"]
                            await patience.pause_after(httpx2.Response(status, text=event.data))
                            break
                        yield event.event, event.data
                    else:
                        await patience.pause("the stream ended", False)
            except httpx2.SSEError as error:
                raise RemoteError(200, "bad_answer", f"{self.place}: {error}") from error
            except httpx2.TransportError as error:
                await patience.pause(_describe(error), False)

    def _require_open(self) -> None:
        if self._client.is_closed:
            raise DetachedError("this BoardClient has been closed")


def decode(response: httpx2.Response, kind: Any) -> Any:
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        detail = f"the answer is not a board server's ({error}); check base_url"
        raise RemoteError(response.status_code, "bad_answer", detail) from None


def _present(query: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}


def _is_refusal(response: httpx2.Response) -> bool:
    return response.status_code in (409, 422) and _error_in(response).error == "bad_answer"


def _error_in(response: httpx2.Response) -> ErrorAnswer:
    try:
        return msgspec.json.decode(response.content, type=ErrorAnswer)
    except (msgspec.DecodeError, ValueError):
        detail = f"the answer, HTTP {response.status_code}, is not a board server's; check base_url"
        return ErrorAnswer("bad_answer", detail)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
