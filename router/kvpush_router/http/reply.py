"""Writes the answer to one client, or the error that ends it.

A stream is not buffered, so a slow reader slows its engine's stream. One that stops reading is cut off.
"""

import asyncio
import contextlib
import logging
import time
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter

from kvpush_router.budget import Budget, Lease
from kvpush_router.codecs import sse
from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.raw_json import as_object
from kvpush_router.codecs.sse import Event
from kvpush_router.errors import Refusal
from kvpush_router.http.errors import error_json, error_response
from kvpush_router.http.limits.upload import UploadStalled
from kvpush_router.request.attempt import Context
from kvpush_router.request.response import Response
from kvpush_router.telemetry.record import Record
from kvpush_router.telemetry.report import served_headers, server_timing
from kvpush_router.telemetry.timeline import Stage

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
    response: web.StreamResponse  # for the handler to return
    _writer: StreamWriter

    def __init__(self, http: web.Request, codec: Codec, record: Record, context: Context, budget: Budget) -> None:
        self._http, self._codec, self._record, self._context, self._budget = http, codec, record, context, budget
        self.status = 0  # of the answer or the error, once there is one
        self._has_begun = False  # the client has the headers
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

    async def start(self, response: Response) -> bool:
        """Begins to pass an engine's answer on. Returns whether its body must still be given to `write`."""
        self.status, self._is_held = response.status, response.rest is None
        if response.events is None:
            self.stop_keep_alives()
        if self._has_begun:  # keep-alives have sent its headers
            if response.events is None:  # an engine's error, which is too late to be the status
                await self._end_with_event(_as_one_line_of_json(self.status, response.head))
            return response.events is not None
        assert self._record.served
        self._is_stream = response.events is not None
        headers = {"Content-Type": response.content_type, **self._own_headers(), **served_headers(self._record.served)}
        if self._is_held and len(response.head) <= WRITE_BYTES:
            self.response = web.Response(status=response.status, body=response.head, headers=headers)
            return False
        if self._is_held:
            headers["Content-Length"] = str(len(response.head))
        await self._begin(_HeadersWithFirstWrite(status=response.status, headers=headers))
        return True

    async def fail(self, refusal: Refusal) -> None:
        """Makes an error response, or ends a stream that has begun with an error event."""
        self.stop_keep_alives()
        if isinstance(refusal, UploadStalled):
            self._context.metrics.stalled_clients.labels("upload").inc()
        status, message = refusal.status, str(refusal)
        has_answered, self.status = bool(self.status), self.status or status
        if not self._has_begun:
            self.response = error_response(status, message, self._own_headers())
            return
        if not self._is_stream:
            raise self._cut_off()  # which shows the client that the answer is not whole
        if has_answered:
            self._context.metrics.broken_streams.inc()
        await self._end_with_event(error_json(status, message))

    def _own_headers(self) -> dict[str, str]:
        timing = server_timing(self._record, is_whole=not self._is_stream)
        return {"X-Request-Id": self._record.client_id, **timing, **self._record.quota_headers}

    async def _end_with_event(self, error: bytes) -> None:
        await self.write(bytes(self._unsent) + Event(self._codec.error_event_name, error).encode())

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
                if not self._has_begun:
                    headers = {"Content-Type": sse.CONTENT_TYPE, "X-Request-Id": self._record.client_id}
                    headers |= self._record.quota_headers
                    self._is_stream = True
                    await self._begin(_HeadersWithFirstWrite(headers=headers))
                if not (self._unsent or self._protocol.writing_paused):
                    await self._writer.write(KEEP_ALIVE, drain=False)

    async def _begin(self, response: web.StreamResponse) -> None:
        if transport := self._http.transport:
            # So that nothing is left behind for a client that does not read. At 0, a TLS transport stays paused.
            transport.set_write_buffer_limits(1, 0)
        try:
            self._writer = cast(StreamWriter, await response.prepare(self._http))
        except ConnectionError:
            raise ClientGone from None
        self.response, self._has_begun = response, True

    async def write(self, data: bytes) -> None:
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

    def try_write(self, data: bytes) -> bool:
        """It frames the chunk itself, since aiohttp's writer can be called only from a task."""
        transport = self._protocol.transport
        has_headers = self._writer.output_size > 0
        if not (has_headers and transport) or transport.is_closing():
            return False
        if self._protocol.writing_paused or not 0 < len(data) <= WRITE_BYTES:
            return False
        if self._keep_alives:
            self._written_at = time.monotonic()
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._writer.chunked else data)
        return True

    async def _wait_for_reader(self) -> None:
        lease, began = Lease(self._budget, self._record.tenant, is_for_reader=True), time.monotonic()
        try:
            has_room = self._is_held or lease.try_grow(BLOCKED_BYTES, may_take_last=False)
            if lease.size:
                lease.make_optional(self._cut_off_for_not_reading)
            most_seconds = self._context.settings.client_stall_seconds if has_room else SHORT_OF_MEMORY_SECONDS
            async with self._context.clock.timeout(most_seconds):
                await self._writer.drain()
        except TimeoutError:
            self._cut_off_for_not_reading()
            raise ClientGone from None
        finally:
            lease.release()
            self._record.timeline.pause(Stage.CLIENT, time.monotonic() - began)

    def _cut_off_for_not_reading(self) -> None:
        log.warning("client does not read", extra={"request_id": self._record.client_id})
        self._context.metrics.stalled_clients.labels("read").inc()
        self._cut_off()

    def _cut_off(self) -> ClientGone:
        if transport := self._http.transport:
            transport.abort()
        return ClientGone()


def _as_one_line_of_json(status: int, error: bytes) -> bytes:
    is_json = as_object(error) is not None
    return b" ".join(error.splitlines()) if is_json else error_json(status, error.decode(errors="replace"))
