"""Makes clients' connections take turns at being read.

The event loop reads from every connection that has data before any running stream has its next turn. With a thousand
uploads at once that takes hundreds of milliseconds, and fills as many buffers. So once a round's time is spent, a
connection is paused. Its data then waits in the kernel, where it costs the router nothing.
"""

import asyncio
import itertools
import time
from typing import cast

from aiohttp import web

from kvpush_router.api.turns import Turns

READ_BYTES = 2**17
RESUMED_PER_ROUND = 32
HANDLER_SECONDS = 0.0001  # about what a read sets off, beyond the time that it takes itself


class PacedReading:
    def __init__(self, server: web.Server, turns: Turns) -> None:
        self._server, self.turns = server, turns
        self.buffer = memoryview(bytearray(READ_BYTES))  # one for all, since each read is copied out at once
        self._paused: dict[asyncio.Transport, None] = {}  # the longest waiting first

    def new_connection(self) -> asyncio.BufferedProtocol:
        return _Connection(self, self._server())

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

    def __init__(self, pacing: PacedReading, handler: web.RequestHandler) -> None:
        self._pacing, self._handler = pacing, handler

    def get_buffer(self, sizehint: int) -> memoryview:
        """A read cannot be declined, so one that is out of turn gets a single byte."""
        return self._pacing.buffer[:1] if self._pacing.turns.is_spent else self._pacing.buffer

    def buffer_updated(self, nbytes: int) -> None:
        turns, began = self._pacing.turns, time.perf_counter()
        self._handler.data_received(bytes(self._pacing.buffer[:nbytes]))
        if turns.is_spent:
            self._pacing.pause(self._transport)
        turns.charge(time.perf_counter() - began + HANDLER_SECONDS)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handler.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()
