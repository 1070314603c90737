"""Stands between clients' connections and aiohttp, to bound what they cost before any handler sees them.

The event loop reads from every connection that has data before any running stream has its next turn. With a thousand
uploads at once that takes hundreds of milliseconds, and fills as many buffers. So once a round's time is spent, a
connection is paused. Its data then waits in the kernel, where it costs the router nothing.

aiohttp also keeps headers of any allowed size, and waits an hour for their end. So a connection counts as `unclaimed`
until a request on it has shown a key, and is closed if its headers do not arrive in time. Large headers are then
charged to that tenant, and their connection is closed after the answer, since aiohttp would keep them. So is a TLS
connection that has carried a large request, whose buffers would stay at half a megabyte.
"""

import asyncio
import itertools
import time
from typing import NoReturn, cast

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from kvpush_router.budget import NO_MEMORY, Budget, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.errors import Overloaded
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.http.limits.unclaimed import HEADER_COPIES, USUAL_HEADER_BYTES, Unclaimed

READ_BYTES = 2**17
RESUMED_PER_ROUND = 32
HANDLER_SECONDS = 0.0001  # about what a read sets off, beyond the time that it takes itself
SWEEPS_PER_TIMEOUT = 4
LARGE_TLS_READ_BYTES = 2**15


class Connections:
    def __init__(self, budget: Budget, clock: ResponsiveClock, stall_seconds: float) -> None:
        self._stall_seconds, self.unclaimed = stall_seconds, Unclaimed()
        self.budget, self.clock, self.loop_budget = budget, clock, LoopBudget()
        self.awaiting_headers: dict[asyncio.Transport, float] = {}  # since when
        self.buffer = memoryview(bytearray(READ_BYTES))  # one for all, since each read is copied out at once
        self._paused: dict[asyncio.Transport, None] = {}  # the longest waiting first

    def new_connection(self, server: web.Server) -> asyncio.BufferedProtocol:
        return _Connection(self, server())

    async def close_stalled(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._stall_seconds / SWEEPS_PER_TIMEOUT)
            overdue = self.clock.now() - self._stall_seconds
            for transport in [each for each, since in self.awaiting_headers.items() if since < overdue]:
                transport.abort()

    def pause(self, transport: asyncio.Transport) -> None:
        if transport.is_reading():  # otherwise aiohttp has paused it, and will resume it
            transport.pause_reading()
            if not self._paused:
                asyncio.get_running_loop().call_soon(self._resume_some)
            self._paused[transport] = None

    def _resume_some(self) -> None:
        for transport in list(itertools.islice(self._paused, RESUMED_PER_ROUND)):
            del self._paused[transport]
            if not transport.is_closing():
                transport.resume_reading()
        if self._paused:
            asyncio.get_running_loop().call_soon(self._resume_some)


@web.middleware
async def track_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Tells a connection when each of its requests begins and ends."""
    connection = _connection_of(request)
    connection.request_began(request)
    try:
        response = await handler(request)
        if connection.holds_much:
            response.force_close()
        return response
    finally:
        connection.request_ended()


async def announce_closing(request: web.Request, response: web.StreamResponse) -> None:
    """A stream's headers go out before its handler returns, and its client must know not to reuse the connection."""
    if request.transport and not request.transport.is_closing() and _connection_of(request).holds_much:
        response.headers["Connection"] = "close"


def claim_connection(http: web.Request, tenant: str) -> None:
    """Call it once the request's key has been checked. Raises Overloaded."""
    _connection_of(http).claim(tenant, sum(len(name) + len(value) for name, value in http.raw_headers))


def _connection_of(http: web.Request) -> "_Connection":
    if http.transport is None or http.transport.is_closing():
        raise asyncio.CancelledError  # as aiohttp itself ends a handler whose client has left
    return cast(_Connection, http.transport.get_protocol())


class _Connection(asyncio.BufferedProtocol):
    """Passes everything on to aiohttp's own protocol."""

    def __init__(self, connections: Connections, handler: web.RequestHandler) -> None:
        self._all, self._handler = connections, handler
        self._body: StreamReader | None = None  # of its latest request
        self._is_serving = self._is_claimed = False  # both are about its latest request
        self._unclaimed_bytes = self._request_bytes = 0  # the second is all that has come since its last answer
        self._has_large_tls_buffers, self._lease = False, Lease(connections.budget)

    def get_buffer(self, sizehint: int) -> memoryview:
        """A read cannot be declined, so one that is out of turn gets a single byte."""
        return self._all.buffer[:1] if self._all.loop_budget.is_spent else self._all.buffer

    def buffer_updated(self, nbytes: int) -> None:
        loop_budget, began, data = self._all.loop_budget, time.perf_counter(), bytes(self._all.buffer[:nbytes])
        is_in_body = self._body is not None and not self._body.is_eof()
        self._request_bytes += nbytes
        self._has_large_tls_buffers |= self._is_tls and self._request_bytes > LARGE_TLS_READ_BYTES
        if not (is_in_body and self._is_claimed):
            self._unclaimed_bytes += nbytes
            # A few bytes after a body must not put its running stream at the mercy of strangers.
            if not (self._is_serving and self._is_claimed) or self._unclaimed_bytes > USUAL_HEADER_BYTES:
                self._all.unclaimed.hold(self._transport, self._unclaimed_bytes)
        if not (is_in_body or self._is_serving or data.isspace()):  # some clients end a body with a blank line
            self._all.awaiting_headers.setdefault(self._transport, self._all.clock.now())
        self._handler.data_received(data)
        if loop_budget.is_spent:
            self._all.pause(self._transport)
        loop_budget.charge(time.perf_counter() - began + HANDLER_SECONDS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._is_tls = transport.get_extra_info("sslcontext") is not None
        self._all.awaiting_headers[self._transport] = self._all.clock.now()
        self._handler.connection_made(transport)
        self._all.unclaimed.hold(self._transport, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.awaiting_headers.pop(self._transport, None)
        self._all.unclaimed.release(self._transport)
        self._lease.release()
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    # What the handlers call.

    @property
    def holds_much(self) -> bool:
        return bool(self._lease.size) or self._has_large_tls_buffers or self._unclaimed_bytes > USUAL_HEADER_BYTES

    def request_began(self, http: web.Request) -> None:
        self._all.awaiting_headers.pop(self._transport, None)
        self._body, self._is_serving, self._is_claimed = http.content, True, False

    def claim(self, tenant: str, header_bytes: int) -> None:
        if header_bytes > USUAL_HEADER_BYTES:
            self._lease.release()
            self._lease = Lease(self._all.budget, tenant)
            if not self._lease.try_grow(HEADER_COPIES * header_bytes, may_take_last=False):
                raise Overloaded(NO_MEMORY)
        self._is_claimed, self._unclaimed_bytes = True, 0
        self._all.unclaimed.release(self._transport)

    def request_ended(self) -> None:
        self._is_serving, self._request_bytes = False, 0
        if not self._transport.is_closing():
            self._all.unclaimed.hold(self._transport, self._unclaimed_bytes)
