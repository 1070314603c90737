"""The router's HTTP calls to endpoints."""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import aiohttp
import msgspec

from kvpush_connector.adapter_report import ADAPTER_HEADER
from kvpush_connector.cache_report import HandOver, Heir
from kvpush_connector.contract import (
    HAND_OVER_ROUTE,
    OPEN_REQUESTS_ROUTE,
    PROGRESS_ROUTE,
    RECEIPT_ROUTE,
    RELEASE_ROUTE,
    Progress,
)
from kvpush_connector.journal import WATCH_HEADER, Watch
from kvpush_connector.receipt import CLIENT_ID_HEADER, Receipt, read_receipt
from kvpush_router.budget import Budget, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.parsing import Pieces
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.request.http_exchange import ConnectionFailed, Exchange
from kvpush_router.request.http_pool import HttpPool
from kvpush_router.request.response import Response, read_head
from kvpush_router.request.waits import EndpointUnreachable, Wait, Waits

CONTROL_SECONDS = 3


class Output(Protocol):
    """Where an answer's bytes go."""

    async def write(self, data: bytes) -> None:
        """Waits if the client reads slowly."""

    def try_write(self, data: bytes) -> bool:
        """Writes nothing and returns false if that could need a wait."""


class EndpointClient:
    def __init__(
        self, session: aiohttp.ClientSession, fleet: Fleet, waits: Waits, clock: ResponsiveClock, budget: Budget
    ) -> None:
        self._session, self._fleet, self._waits, self._clock, self._budget = session, fleet, waits, clock, budget
        self.pool = HttpPool()  # for requests. The rare control calls go through the session

    async def send(
        self,
        endpoint: Endpoint,
        request: ApiRequest,
        attempt_id: str,
        body: Pieces,
        is_movable: Callable[[], bool],
        watch: Watch = Watch.FAULTS,
        must_be_whole: bool = False,
    ) -> Response:
        """Sends one request, or raises EndpointUnreachable. Cancelling this hangs up, which makes vLLM abort."""
        ours = {"X-Request-Id": attempt_id, "Content-Type": "application/json", WATCH_HEADER: watch.value}
        ours |= self._fleet.credentials(endpoint.url)
        if request.client_id:
            ours[CLIENT_ID_HEADER] = request.client_id
        if request.adapter_version:
            ours[ADAPTER_HEADER] = request.adapter_version
        if request.method != "POST":
            body.clear()
        http = self.pool.send(endpoint.url, request.method, request.target, {**request.headers, **ours}, body)
        http.request_id, http.is_streamed = attempt_id, request.is_streamed and not must_be_whole
        try:
            with self._waiting_on(endpoint, http, is_movable):
                await http.wait_for_headers()
                return await read_head(http, request, Lease(self._budget, request.facts.tenant), must_be_whole)
        except BaseException:
            http.close()
            raise

    async def pump(
        self,
        endpoint: Endpoint,
        response: Response,
        output: Output,
        is_movable: Callable[[], bool],
        can_hand_over: Callable[[], bool],
    ) -> None:
        """Passes the rest of a response on, until it ends or reports a fault. Raises EndpointUnreachable or Paused.

        A stream is passed in whole events, so that the caller can add an error event at any point. Cutting the wait
        short closes the connection and does not interrupt a write, so no committed event is lost.
        """
        assert response.rest
        http, stream, now, try_write = response.rest, response.events, self._clock.now, output.try_write

        def pass_step(chunk: bytes) -> bool:
            liveness.heard_at = now()
            return stream is not None and stream.pass_step(chunk, try_write)

        wait = self._waiting_on(endpoint, http, is_movable)
        wait.can_hand_over = can_hand_over
        with wait as liveness:
            # Nearly all of a stream goes straight to the client, by this shortcut. The loop takes what that declines.
            liveness.heard_at, http.shortcut = now(), pass_step
            while not (stream and stream.has_failed) and (chunk := await http.read()):
                liveness.heard_at = now()
                await output.write(stream.feed(chunk) if stream else chunk)
            if stream and stream.is_journalled and not (stream.is_complete or stream.has_failed):
                raise ConnectionFailed("the stream ended before its last event")
        if stream:
            await output.write(stream.unfinished())

    async def read_next_step(self, endpoint: Endpoint, response: Response, is_movable: Callable[[], bool]) -> Response:
        """Adds a stream's next step to its head, or else notes its fault. Raises EndpointUnreachable."""
        assert response.rest and response.events
        stream, commits = response.events, response.events.commits
        with self._waiting_on(endpoint, response.rest, is_movable):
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

    async def name_heirs(self, leaving: Endpoint, heirs: tuple[Heir, ...]) -> None:
        with suppress(aiohttp.ClientError, TimeoutError):
            await self._control("POST", leaving, HAND_OVER_ROUTE, msgspec.json.encode(HandOver(heirs)))

    async def receipt(self, endpoint: Endpoint, attempt_id: str) -> Receipt | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            return read_receipt(await self._control("GET", endpoint, RECEIPT_ROUTE + attempt_id))
        return None

    async def models(self, endpoint: Endpoint) -> bytes:
        """Returns nothing if the endpoint does not answer."""
        with suppress(aiohttp.ClientError, TimeoutError):
            return await self._control("GET", endpoint, "/v1/models")
        return b""

    async def is_healthy(self, endpoint: Endpoint) -> bool:
        try:
            await self._control("GET", endpoint, "/health")
        except (aiohttp.ClientError, TimeoutError):
            return False
        return True

    async def open_requests(self, endpoint: Endpoint) -> dict[str, int] | None:
        """Returns how much of each one's answer has been sent, or None if the endpoint lacks the route."""
        with suppress(aiohttp.ClientResponseError, msgspec.DecodeError):
            return msgspec.json.decode(await self._control("GET", endpoint, OPEN_REQUESTS_ROUTE), type=dict[str, int])
        return None

    def _waiting_on(self, endpoint: Endpoint, call: Exchange, is_movable: Callable[[], bool]) -> Wait:
        if (liveness := self._fleet.liveness_of(endpoint)) is None:
            raise EndpointUnreachable(f"{endpoint.name} is gone", had_request=False)
        return Wait(endpoint, call, is_movable, self._clock.now(), self._waits, self._fleet, liveness)

    async def _control(self, method: str, endpoint: Endpoint, path: str, body: bytes | None = None) -> bytes:
        url, headers = endpoint.url + path, self._fleet.credentials(endpoint.url)
        async with (
            self._clock.timeout(CONTROL_SECONDS),
            self._session.request(method, url, headers=headers, data=body) as response,
        ):
            response.raise_for_status()
            return await response.read()
