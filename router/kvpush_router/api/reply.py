"""Writes the answer to one client, or the error that ends it.

A stream is not buffered, so a slow reader slows its engine's stream. One that stops reading is cut off.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter

from kvpush_router.api.codecs.base import Codec
from kvpush_router.api.errors import error_json, error_response
from kvpush_router.api.raw_json import as_object
from kvpush_router.api.report import served_headers, server_timing
from kvpush_router.api.usage import answer_with_usage, events_with_usage
from kvpush_router.budget import Budget, Lease
from kvpush_router.execution import sse
from kvpush_router.execution.attempt import Context
from kvpush_router.execution.generation import Generation
from kvpush_router.execution.record import Record
from kvpush_router.execution.sse import Event
from kvpush_router.execution.timeline import Stage

log = logging.getLogger(__name__)

WRITE_BYTES = 2**16  # at a time, so that a reader's progress shows
BLOCKED_BYTES = 2**20  # the most that the buffers on both sides of a blocked answer hold
SHORT_OF_MEMORY_SECONDS = 0.25  # all that a blocked answer gets when the budget has no room for those buffers
KEEP_ALIVE = b": keep-alive\n\n"
TIMER_SLACK_SECONDS = 0.002


class ClientGone(Exception):
    """The client has left, or has been cut off."""


class _HeadersWithFirstWrite(web.StreamResponse):
    """The answer's start is at hand, so its headers need no packet of their own."""

    _send_headers_immediately = False  # private to aiohttp. Without it, the only cost is that packet


class Reply:
    _writer: StreamWriter

    def __init__(self, http: web.Request, codec: Codec, record: Record, context: Context, budget: Budget) -> None:
        self._http, self._codec, self._record, self._context, self._budget = http, codec, record, context, budget
        self.status = 0  # of the answer or the error, once there is one
        self._begun: web.StreamResponse | None = None  # set once the client has the headers
        self._is_stream = False
        self._is_held = False  # the whole answer is in memory, and on the budget already
        self._protocol = http.protocol
        self._unsent: bytes | memoryview = b""  # the rest of what is being written
        self._keep_alives: asyncio.Task[None] | None = None
        self._written_at = 0.0  # noted only for keep-alives

    def start_keep_alives(self, seconds: float) -> None:
        self._keep_alives = asyncio.create_task(self._keep_alive(seconds))

    def stop_keep_alives(self) -> None:
        if self._keep_alives:
            self._keep_alives.cancel()

    async def relay(self, generation: Generation) -> web.StreamResponse:
        """Passes an engine's answer on, as bytes. Only the cache figures in it are parsed."""
        attempt, response, codec = generation.opener, generation.response, self._codec
        if response.events is None:
            self.stop_keep_alives()
        if response.rest is None and response.is_good:
            response.head = codec.select(response.head, self._http.match_info)
            if codec.cache_field in response.head and (usage := await attempt.prefill_usage()):
                response.head = answer_with_usage(codec, response.head, usage)
        self.status = response.status
        if self._begun and response.events is None:  # an engine's error, which is too late to be the status
            if as_object(response.head) is None:
                return await self._end_with_event(error_json(self.status, response.head.decode(errors="replace")))
            return await self._end_with_event(b" ".join(response.head.splitlines()))

        async def write_with_usage(events: bytes) -> None:
            usage = await attempt.prefill_usage()
            await self._write(events_with_usage(codec, events, usage) if usage else events)

        def write_events(events: bytes) -> Awaitable[None]:
            return write_with_usage(events) if codec.cache_field in events else self._write(events)

        self._is_stream, self._is_held = response.events is not None, response.rest is None
        if (begun := self._begun) is None:
            headers = {"Content-Type": response.content_type, **self._own_headers(), **served_headers(attempt)}
            if self._is_held and len(response.head) <= WRITE_BYTES:
                return web.Response(status=response.status, body=response.head, headers=headers)
            if self._is_held:
                headers["Content-Length"] = str(len(response.head))
            begun = await self._begin(_HeadersWithFirstWrite(status=response.status, headers=headers))
        await generation.pass_on(write_events if self._is_stream else self._write)
        return begun

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """Returns an error response, or ends a stream that has begun with an error event."""
        self.stop_keep_alives()
        has_answered, self.status = bool(self.status), self.status or status
        if self._begun is None:
            return error_response(status, message, self._own_headers())
        if not self._is_stream:
            raise self._cut_off()  # which shows the client that the answer is not whole
        if has_answered:
            self._context.metrics.broken_streams.inc()
        return await self._end_with_event(error_json(status, message))

    def _own_headers(self) -> dict[str, str]:
        return {"X-Request-Id": self._record.client_id, **server_timing(self._record, is_whole=not self._is_stream)}

    async def _end_with_event(self, error: bytes) -> web.StreamResponse:
        assert self._begun
        await self._write(bytes(self._unsent) + Event(self._codec.error_event_name, error).encode())
        return self._begun

    async def _keep_alive(self, seconds: float) -> None:
        """Sends a comment whenever the stream has been silent for that long, and first its headers if need be.

        No event has gone out with those headers, so attempts can still be retried. Nothing here waits for the client,
        so a comment never lands in the middle of another write.
        """
        self._written_at = time.monotonic()
        with contextlib.suppress(ClientGone, ConnectionError):
            while True:
                await asyncio.sleep(self._written_at + seconds - time.monotonic())
                if time.monotonic() < self._written_at + seconds - TIMER_SLACK_SECONDS:
                    continue
                self._written_at = time.monotonic()
                if self._begun is None:
                    headers = {"Content-Type": sse.CONTENT_TYPE, "X-Request-Id": self._record.client_id}
                    self._is_stream = True
                    await self._begin(_HeadersWithFirstWrite(headers=headers))
                if not (self._unsent or self._protocol.writing_paused):
                    await self._writer.write(KEEP_ALIVE, drain=False)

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
        if self._keep_alives and data:
            self._written_at = time.monotonic()
        try:
            while self._unsent:
                part, self._unsent = self._unsent[:WRITE_BYTES], self._unsent[WRITE_BYTES:]
                await self._writer.write(part, drain=False)
                if self._protocol.writing_paused:
                    await self._wait_for_reader()
        except ConnectionError:
            raise ClientGone from None

    async def _wait_for_reader(self) -> None:
        lease, began = Lease(self._budget), time.monotonic()
        try:
            has_room = self._is_held or lease.try_grow(BLOCKED_BYTES, may_take_last=False)
            most_seconds = self._context.settings.client_stall_seconds if has_room else SHORT_OF_MEMORY_SECONDS
            async with self._context.clock.timeout(most_seconds):
                await self._writer.drain()
        except TimeoutError:
            log.warning("client does not read", extra={"request_id": self._record.client_id})
            self._context.metrics.stalled_clients.labels("read").inc()
            raise self._cut_off() from None
        finally:
            lease.release()
            self._record.timeline.pause(Stage.CLIENT, time.monotonic() - began)

    def _cut_off(self) -> ClientGone:
        if transport := self._http.transport:
            transport.abort()
        return ClientGone()
