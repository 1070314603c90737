"""Stands between clients' connections and aiohttp, to bound what they cost before any handler sees them.

The event loop reads from every connection that has data before any running stream has its next turn. With a thousand
uploads at once that takes hundreds of milliseconds, and fills as many buffers. So once a round's time is spent, a
connection is paused. Its data then waits in the kernel, where it costs the router nothing.

aiohttp also keeps headers of any allowed size, and waits an hour for their end. So large ones are charged to the memory
budget, and a connection whose headers do not arrive in time is closed.
"""

import asyncio
import itertools
import time
from typing import NoReturn, cast

from aiohttp import StreamReader, web

from kvpush_router.api.turns import Turns
from kvpush_router.budget import Budget, Lease
from kvpush_router.clock import ResponsiveClock

READ_BYTES = 2**17
RESUMED_PER_ROUND = 32
HANDLER_SECONDS = 0.0001  # about what a read sets off, beyond the time that it takes itself
FREE_HEADER_BYTES = 2**14
HEADER_COPIES = 2  # aiohttp keeps them as bytes and as text
SWEEPS_PER_TIMEOUT = 4


class Connections:
    def __init__(self, server: web.Server, budget: Budget, clock: ResponsiveClock, stall_seconds: float) -> None:
        self._server, self._stall_seconds = server, stall_seconds
        self.budget, self.clock, self.turns = budget, clock, Turns()
        self.awaiting_headers: dict[asyncio.Transport, float] = {}  # since when
        self.buffer = memoryview(bytearray(READ_BYTES))  # one for all, since each read is copied out at once
        self._paused: dict[asyncio.Transport, None] = {}  # the longest waiting first

    def new_connection(self) -> asyncio.BufferedProtocol:
        return _Connection(self, self._server())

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


class _Connection(asyncio.BufferedProtocol):
    """Passes everything on to aiohttp's own protocol."""

    def __init__(self, connections: Connections, handler: web.RequestHandler) -> None:
        self._all, self._handler = connections, handler
        self._body: StreamReader | None = None  # of its latest request
        self._header_bytes, self._lease = 0, Lease(connections.budget)

    def get_buffer(self, sizehint: int) -> memoryview:
        """A read cannot be declined, so one that is out of turn gets a single byte."""
        return self._all.buffer[:1] if self._all.turns.is_spent else self._all.buffer

    def buffer_updated(self, nbytes: int) -> None:
        turns, began, data = self._all.turns, time.perf_counter(), bytes(self._all.buffer[:nbytes])
        is_between_bodies = self._body is None or self._body.is_eof()
        parsed = self._handler._messages  # aiohttp has no other way to say that a request's headers have ended
        parsed_before = len(parsed)
        self._handler.data_received(data)
        if len(parsed) > parsed_before:
            self._headers_ended(*parsed[-1])
        elif is_between_bodies and (self._header_bytes or data.strip()):  # some clients end a body with a blank line
            self._all.awaiting_headers.setdefault(self._transport, self._all.clock.now())
            self._header_bytes += nbytes
            self._charge(self._header_bytes)
        if turns.is_spent:
            self._all.pause(self._transport)
        turns.charge(time.perf_counter() - began + HANDLER_SECONDS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all.awaiting_headers[self._transport] = self._all.clock.now()
        self._handler.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.awaiting_headers.pop(self._transport, None)
        self._lease.release()
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def _headers_ended(self, message: object, body: StreamReader) -> None:
        self._all.awaiting_headers.pop(self._transport, None)
        self._body, self._header_bytes = body, 0
        self._charge(sum(len(name) + len(value) for name, value in getattr(message, "raw_headers", ())))

    def _charge(self, header_bytes: int) -> None:
        """The lease only grows while the connection lasts, since aiohttp may still hold earlier requests' headers."""
        more = HEADER_COPIES * (header_bytes - FREE_HEADER_BYTES) - self._lease.size
        if more > 0 and not self._lease.try_grow(more, may_take_last=False):
            self._transport.abort()
