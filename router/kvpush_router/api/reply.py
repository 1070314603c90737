"""Writes the answer to one client, or the error that ends it.

A stream is not buffered, so a slow reader slows its engine's stream. One that stops reading is cut off.
"""

import logging
from collections.abc import Awaitable
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter

from kvpush_router.api.codecs.base import Codec
from kvpush_router.api.errors import error_json, error_response
from kvpush_router.api.usage import answer_with_usage, events_with_usage
from kvpush_router.budget import Budget, Lease
from kvpush_router.execution.attempt import Attempt, Context
from kvpush_router.execution.generation import Generation
from kvpush_router.execution.sse import Event
from kvpush_router.scheduling.placement import served_as

log = logging.getLogger(__name__)

WRITE_BYTES = 2**16  # at a time, so that a reader's progress shows
BLOCKED_BYTES = 2**20  # the most that the buffers on both sides of a blocked answer hold
SHORT_OF_MEMORY_SECONDS = 0.25  # all that a blocked answer gets when the budget has no room for those buffers


class ClientGone(Exception):
    """The client has left, or has been cut off."""


class _HeadersWithFirstWrite(web.StreamResponse):
    """The answer's start is at hand, so its headers need no packet of their own."""

    _send_headers_immediately = False  # private to aiohttp. Without it, the only cost is that packet


def served_headers(attempt: Attempt) -> dict[str, str]:
    """Returns the headers that tell a client how its request was served."""
    how = {"X-KVPush-Served": served_as(attempt.unsplit_reason, attempt.prefill)}
    if attempt.prefill and not attempt.unsplit_reason:
        how["X-KVPush-Prefill"] = attempt.prefill.engine
    endpoint = attempt.endpoint
    if str(endpoint.name) != endpoint.engine:
        how["X-KVPush-Endpoint"] = endpoint.name
    return how | {"X-KVPush-Engine": endpoint.engine}


class Reply:
    _writer: StreamWriter

    def __init__(self, http: web.Request, codec: Codec, client_id: str, context: Context, budget: Budget) -> None:
        self._http, self._codec, self._client_id, self._context, self._budget = http, codec, client_id, context, budget
        self._begun: web.StreamResponse | None = None  # set once the client has the headers
        self._is_stream = False
        self._is_held = False  # the whole answer is in memory, and on the budget already
        self._protocol = http.protocol
        self._unsent: bytes | memoryview = b""  # the rest of what is being written

    async def relay(self, generation: Generation) -> web.StreamResponse:
        """Passes an engine's answer on, as bytes. Only the cache figures in it are parsed."""
        attempt, response, codec = generation.opener, generation.response, self._codec
        headers = {"Content-Type": response.content_type, "X-Request-Id": self._client_id, **served_headers(attempt)}
        if response.rest is None:
            if codec.cache_field in response.head and (usage := await attempt.prefill_usage()):
                response.head = answer_with_usage(codec, response.head, usage)
            if len(response.head) <= WRITE_BYTES:
                return web.Response(status=response.status, body=response.head, headers=headers)
            headers["Content-Length"] = str(len(response.head))

        async def write_with_usage(events: bytes) -> None:
            usage = await attempt.prefill_usage()
            await self._write(events_with_usage(codec, events, usage) if usage else events)

        def write_events(events: bytes) -> Awaitable[None]:
            return write_with_usage(events) if codec.cache_field in events else self._write(events)

        self._is_stream, self._is_held = response.events is not None, response.rest is None
        begun = await self._begin(_HeadersWithFirstWrite(status=response.status, headers=headers))
        await generation.pass_on(write_events if self._is_stream else self._write)
        return begun

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """Returns an error response, or ends a stream that has begun with an error event."""
        if self._begun is None:
            return error_response(status, message, {"X-Request-Id": self._client_id})
        if not self._is_stream:
            raise self._cut_off()  # which shows the client that the answer is not whole
        self._context.metrics.broken_streams.inc()
        await self._write(
            bytes(self._unsent) + Event(self._codec.error_event_name, error_json(status, message)).encode()
        )
        return self._begun

    async def _begin(self, response: web.StreamResponse) -> web.StreamResponse:
        if transport := self._http.transport:
            transport.set_write_buffer_limits(0)  # so that nothing is left behind for a client that does not read
        try:
            self._writer = cast(StreamWriter, await response.prepare(self._http))
        except ConnectionError:
            raise ClientGone from None
        self._begun = response
        return response

    async def _write(self, data: bytes) -> None:
        self._unsent = memoryview(data) if len(data) > WRITE_BYTES else data
        try:
            while self._unsent:
                part, self._unsent = self._unsent[:WRITE_BYTES], self._unsent[WRITE_BYTES:]
                await self._writer.write(part, drain=False)
                if self._protocol.writing_paused:
                    await self._wait_for_reader()
        except ConnectionError:
            raise ClientGone from None

    async def _wait_for_reader(self) -> None:
        lease = Lease(self._budget)
        try:
            has_room = self._is_held or lease.try_grow(BLOCKED_BYTES, may_take_last=False)
            most_seconds = self._context.settings.client_stall_seconds if has_room else SHORT_OF_MEMORY_SECONDS
            async with self._context.clock.timeout(most_seconds):
                await self._writer.drain()
        except TimeoutError:
            log.warning("client does not read", extra={"request_id": self._client_id})
            self._context.metrics.stalled_clients.labels("read").inc()
            raise self._cut_off() from None
        finally:
            lease.release()

    def _cut_off(self) -> ClientGone:
        if transport := self._http.transport:
            transport.abort()
        return ClientGone()
