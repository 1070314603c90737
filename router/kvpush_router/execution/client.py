"""The router's HTTP calls to endpoints."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import lru_cache

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from kvpush_connector.contract import PROGRESS_ROUTE, RELEASE_ROUTE, Progress
from kvpush_connector.journal import WATCH_HEADER, Watch
from kvpush_router.budget import Budget, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.execution.request import Pieces, Request
from kvpush_router.execution.response import Response, read_head
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Wait
from kvpush_router.fleet.monitor import Fleet

CONTROL_SECONDS = 3
JOINED_BYTES = 8192  # a smaller body is copied, to go out with its headers in one packet


class EndpointClient:
    def __init__(self, session: aiohttp.ClientSession, fleet: Fleet, clock: ResponsiveClock, budget: Budget) -> None:
        self._session, self._fleet, self._clock, self._budget = session, fleet, clock, budget

    async def send(
        self,
        endpoint: Endpoint,
        request: Request,
        attempt_id: str,
        body: Pieces,
        is_movable: Callable[[], bool],
        watch: Watch = Watch.FAULTS,
        must_be_whole: bool = False,
    ) -> Response:
        """Sends one request, or raises EndpointUnreachable. Cancelling this hangs up, which makes vLLM abort."""
        ours = {"X-Request-Id": attempt_id, "Content-Type": "application/json", WATCH_HEADER: watch.value}
        timeout = asyncio.timeout(None)
        with self._fleet.waiting_on(endpoint, Wait(lambda: timeout.reschedule(0), is_movable)), ExitStack() as at_end:
            at_end.callback(body.clear)  # or a traceback could keep the body long after its lease has ended
            async with timeout:
                http = await self._session.request(
                    request.method,
                    _url(endpoint.url, request.target),
                    data=_payload(body) if request.method == "POST" else None,
                    headers={**request.headers, **ours},
                    allow_redirects=False,
                )
                return await read_head(http, request, Lease(self._budget), must_be_whole)

    async def pump(
        self,
        endpoint: Endpoint,
        response: Response,
        write: Callable[[bytes], Awaitable[None]],
        is_movable: Callable[[], bool],
    ) -> None:
        """Passes the rest of a response to `write`, until it ends or reports a fault. Raises EndpointUnreachable.

        A stream is passed in whole events, so that the caller can add an error event at any point. Cutting the wait
        short closes the connection and does not interrupt `write`, so no committed event is lost.
        """
        assert response.rest
        read, stream, now = response.rest.content.readany, response.events, self._clock.now
        with self._fleet.waiting_on(endpoint, Wait(response.rest.close, is_movable)) as liveness:
            liveness.heard_at = now()
            while not (stream and stream.has_failed) and (chunk := await read()):
                liveness.heard_at = now()
                await write(stream.feed(chunk) if stream else chunk)
            if stream and stream.is_journalled and not (stream.is_complete or stream.has_failed):
                raise aiohttp.ClientPayloadError("the stream ended before its last event")
        if stream:
            await write(stream.unfinished())

    async def read_next_step(self, endpoint: Endpoint, response: Response, is_movable: Callable[[], bool]) -> Response:
        """Adds a stream's next step to its head, or else notes its fault. Raises EndpointUnreachable."""
        assert response.rest and response.events
        stream, commits = response.events, response.events.commits
        with self._fleet.waiting_on(endpoint, Wait(response.rest.close, is_movable)):
            while stream.commits == commits and not stream.fault:
                if not (chunk := await response.rest.content.readany()):
                    raise aiohttp.ClientPayloadError("the stream ended before its last event")
                response.head += stream.feed(chunk)
        response.fault = stream.fault
        return response

    async def progress(self, endpoint: Endpoint, attempt_id: str) -> Progress:
        """Asks an endpoint how far it has got with its leg of a handoff."""
        try:
            return msgspec.json.decode(await self._control("GET", endpoint, PROGRESS_ROUTE + attempt_id), type=Progress)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return Progress.UNKNOWN

    async def release(self, prefill: Endpoint, attempt_id: str) -> None:
        """Tells a prefill endpoint that nobody will ask for a handoff's KV, so that it can free the blocks."""
        with suppress(aiohttp.ClientError, TimeoutError):
            await self._control("POST", prefill, RELEASE_ROUTE + attempt_id)

    async def is_healthy(self, endpoint: Endpoint) -> bool:
        try:
            await self._control("GET", endpoint, "/health")
        except (aiohttp.ClientError, TimeoutError):
            return False
        return True

    async def _control(self, method: str, endpoint: Endpoint, path: str) -> bytes:
        async with self._clock.timeout(CONTROL_SECONDS), self._session.request(method, endpoint.url + path) as response:
            response.raise_for_status()
            return await response.read()


class _PiecesPayload(aiohttp.Payload):
    """A body that is sent a piece at a time, as the connection takes them. It empties the list."""

    _autoclose = True

    def __init__(self, pieces: Pieces, size: int) -> None:
        pieces.reverse()
        super().__init__(pieces)
        self._size = size

    async def write(self, writer: AbstractStreamWriter) -> None:
        while self._value:
            await writer.write(self._value.pop())

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(reversed(self._value)).decode(encoding, errors)


def _payload(body: Pieces) -> bytes | aiohttp.Payload:
    size = sum(map(len, body))
    return b"".join(body) if size <= JOINED_BYTES else _PiecesPayload(body, size)


@lru_cache(maxsize=4096)
def _url(base: str, target: str) -> URL:
    return URL(base + target, encoded=True)
