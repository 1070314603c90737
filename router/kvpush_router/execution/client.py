"""The router's HTTP calls to endpoints."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache

import aiohttp
import msgspec
from yarl import URL

from kvpush_connector.contract import PROGRESS_ROUTE, RELEASE_ROUTE, Progress
from kvpush_router.execution import sse
from kvpush_router.execution.request import Request
from kvpush_router.execution.sse import EVENT_END, Event
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet

CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=3)


@dataclass
class Response:
    """An endpoint's response, read just far enough to know whether it is good."""

    status: int
    content_type: str
    head: bytes  # the whole body, or a stream's first events
    stream: aiohttp.ClientResponse | None = None  # the rest, still open
    is_engine_error: bool = False  # in a stream this can be so although the status is 200

    def close(self) -> None:
        if self.stream:
            self.stream.close()  # a stream that was read to its end has given its connection back already


class EndpointClient:
    def __init__(self, session: aiohttp.ClientSession, fleet: Fleet) -> None:
        self._session, self._fleet = session, fleet

    async def send(self, endpoint: Endpoint, request: Request, attempt_id: str, body: bytes) -> Response:
        """Sends one request, or raises EndpointUnreachable. Cancelling this hangs up, which makes vLLM abort."""
        headers = {**request.headers, "X-Request-Id": attempt_id, "Content-Type": "application/json"}
        async with self._fleet.waiting_on(endpoint):
            response = await self._session.request(
                request.method,
                _url(endpoint.url, request.target),
                data=body if request.method == "POST" else None,
                headers=headers,
                allow_redirects=False,
            )
            try:
                status, content_type = response.status, response.headers.get("Content-Type", "application/json")
                if not content_type.startswith(sse.CONTENT_TYPE):
                    return Response(status, content_type, await response.read(), is_engine_error=status >= 500)
                head, first = await _read_past_preamble(response, request)
                return Response(status, content_type, head, response, request.is_engine_error(first))
            except BaseException:
                response.close()
                raise

    async def pump(self, endpoint: Endpoint, response: Response, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Passes a stream to `write` until it ends or the client leaves, or raises EndpointUnreachable.

        It passes whole events only, so that the caller can add an error event at any point.
        """
        assert response.stream
        read, events, unfinished = response.stream.content.readany, response.head, b""
        async with self._fleet.waiting_on(endpoint) as liveness:
            while events:
                liveness.heard_at = time.monotonic()
                if unfinished or not events.endswith(EVENT_END):
                    whole, end, unfinished = (unfinished + events).rpartition(EVENT_END)
                    events = whole + end
                try:
                    await write(events)
                except ConnectionError:
                    return  # the client left, which is no fault of the endpoint
                events = await read()
        if unfinished:
            await write(unfinished)

    async def progress(self, endpoint: Endpoint, attempt_id: str) -> Progress:
        """Asks an endpoint how far it has got with its leg of a handoff."""
        url = endpoint.url + PROGRESS_ROUTE + attempt_id
        try:
            async with self._session.get(url, timeout=CONTROL_TIMEOUT) as response:
                return msgspec.json.decode(await response.read(), type=Progress)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return Progress.UNKNOWN

    async def release(self, prefill: Endpoint, attempt_id: str) -> None:
        """Tells a prefill endpoint that nobody will ask for a handoff's KV, so that it can free the blocks."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.post(
                prefill.url + RELEASE_ROUTE + attempt_id, timeout=CONTROL_TIMEOUT
            ) as response:
                await response.read()


@lru_cache(maxsize=4096)
def _url(base: str, target: str) -> URL:
    return URL(base + target, encoded=True)


async def _read_past_preamble(response: aiohttp.ClientResponse, request: Request) -> tuple[bytes, Event]:
    """Reads a stream up to the first event that shows work, and returns all that was read along with that event.

    vLLM sends a stream's headers before it has the prompt's KV, so they do not show that the handoff worked.
    """
    head = b""
    while chunk := await response.content.readany():
        head += chunk
        for event in map(Event.parse, head.split(EVENT_END)[:-1]):
            if any(event) and not request.is_preamble(event):
                return head, event
    raise aiohttp.ClientPayloadError("the stream ended before its first event")
