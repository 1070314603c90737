"""The router's HTTP calls to endpoints."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec

from kvpush_connector.contract import PROGRESS_ROUTE, RELEASE_ROUTE, Progress
from kvpush_connector.journal import WATCH_HEADER, Watch
from kvpush_connector.receipt import CLIENT_ID_HEADER
from kvpush_router.budget import Budget, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.execution.http_pool import HttpPool
from kvpush_router.execution.request import Pieces, Request
from kvpush_router.execution.response import Response, read_head
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import ConnectionFailed, Wait
from kvpush_router.fleet.monitor import Fleet

CONTROL_SECONDS = 3


class EndpointClient:
    def __init__(self, session: aiohttp.ClientSession, fleet: Fleet, clock: ResponsiveClock, budget: Budget) -> None:
        self._session, self._fleet, self._clock, self._budget = session, fleet, clock, budget
        self.pool = HttpPool()  # for requests. The rare control calls go through the session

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
        if request.client_id:
            ours[CLIENT_ID_HEADER] = request.client_id
        if request.method != "POST":
            body.clear()
        http = self.pool.send(endpoint.url, request.method, request.target, {**request.headers, **ours}, body)
        try:
            with self._fleet.waiting_on(endpoint, Wait(http.close, is_movable)):
                await http.wait_for_headers()
                return await read_head(http, request, Lease(self._budget), must_be_whole)
        except BaseException:
            http.close()
            raise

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
        read, stream, now = response.rest.read, response.events, self._clock.now
        with self._fleet.waiting_on(endpoint, Wait(response.rest.close, is_movable)) as liveness:
            liveness.heard_at = now()
            while not (stream and stream.fault and stream.has_failed) and (chunk := await read()):
                liveness.heard_at = now()
                await write(stream.feed(chunk) if stream else chunk)
            if stream and stream.is_journalled and not (stream.is_complete or stream.has_failed):
                raise ConnectionFailed("the stream ended before its last event")
        if stream:
            await write(stream.unfinished())

    async def read_next_step(self, endpoint: Endpoint, response: Response, is_movable: Callable[[], bool]) -> Response:
        """Adds a stream's next step to its head, or else notes its fault. Raises EndpointUnreachable."""
        assert response.rest and response.events
        stream, commits = response.events, response.events.commits
        with self._fleet.waiting_on(endpoint, Wait(response.rest.close, is_movable)):
            while stream.commits == commits and not stream.fault:
                if not (chunk := await response.rest.read()):
                    raise ConnectionFailed("the stream ended before its last event")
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
