"""One HTTP/1.1 request to an endpoint and its response, on a connection that is then used again.

httptools parses the response. aiohttp's client would do all of this too, but two calls of it cost as much CPU as the
rest of a request together. Endpoints need none of its redirects, cookies, proxies or compression.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import cast

import httptools

from kvpush_router.codecs.parsing import Pieces

JOINED_BYTES = 2**14  # a smaller request is copied, to go out in one packet
UNREAD_BYTES = 2**16  # at which reading stops. These are outside the budget, so they are kept few
MOST_HEADER_BYTES = 2**16


class ConnectionFailed(Exception):
    """One connection to an endpoint could not be opened, or broke."""

    def __init__(self, message: str, is_refused: bool = False, errno: int | None = None) -> None:
        super().__init__(message)
        self.is_refused, self.errno = is_refused, errno  # both are about opening it


class Paused(Exception):
    """A read was interrupted. The connection stays open, and the next read goes on from the same place."""


class Exchange:
    """Whoever has one must close it, unless it has been read to its end."""

    status = 0
    has_ended = False  # the whole response has come, though some may be unread
    # These are for `dead_connections`.
    request_id, is_streamed = "", False
    received_bytes = 0  # of the answer's body
    activity = 0  # rises whenever bytes move, either way

    def __init__(self, request: Pieces) -> None:
        """It empties `request` as the pieces are sent."""
        self.unsent = request
        self.headers: dict[bytes, bytes] = {}  # with names in lower case
        self.connecting: asyncio.Task[None] | None = None
        self.connection: Connection | None = None
        # Set on a connection that was idle, until a byte has come. It returns whether it has sent the request anew.
        self.resend: Callable[[], bool] | None = None
        # Offered each chunk that comes while `read` waits. If it takes one, that saves waking the reader's task.
        self.shortcut: Callable[[bytes], bool] | None = None
        self._chunks: deque[bytes] = deque()
        self._unread_bytes, self._is_paused = 0, False
        self._error: ConnectionFailed | None = None
        self._waiter: asyncio.Future[None] | None = None

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    @property
    def is_read(self) -> bool:
        return self.has_ended and not self._chunks

    @property
    def is_awaited(self) -> bool:
        """False while the router is busy with what has come, as when its own client reads slowly."""
        return self._waiter is not None and not self._waiter.done()

    async def wait_for_headers(self) -> None:
        while not self.status:
            await self._next_event()

    async def read(self) -> bytes:
        """Returns all of the body that has come, or nothing at its end. Raises ConnectionFailed or Paused."""
        while not self._chunks:
            if self.has_ended:
                return b""
            if self._is_paused:
                self._is_paused = False
                raise Paused
            await self._next_event()
        data = self._chunks.pop() if len(self._chunks) == 1 else b"".join(self._chunks)
        self._chunks.clear()
        if self._unread_bytes > UNREAD_BYTES and self.connection:
            self.connection.transport.resume_reading()
        self._unread_bytes = 0
        return data

    def pause(self) -> None:
        """Makes `read` raise Paused once, when it has given all that has come."""
        self._is_paused = True
        self.wake()

    def close(self) -> None:
        """Hangs up, which makes vLLM abort the request. A read that is waiting fails."""
        self.shortcut = None
        if not self.has_ended:
            self.fail(ConnectionFailed("the router hung up"))

    # The rest is for the connection and its pool.

    def add(self, chunk: bytes) -> None:
        self.received_bytes += len(chunk)
        if self.shortcut and self.is_awaited and self.shortcut(chunk):
            return
        self._chunks.append(chunk)
        self._unread_bytes += len(chunk)
        if self._unread_bytes > UNREAD_BYTES and self.connection:
            self.connection.transport.pause_reading()
        self.wake()

    def end(self) -> None:
        self.has_ended, self.connection = True, None
        self.unsent.clear()
        self.wake()

    def fail(self, error: ConnectionFailed) -> None:
        connection, self.connection, self._error = self.connection, None, self._error or error
        self.resend = None
        if connection:
            connection.exchange = None
            connection.transport.abort()
        if self.connecting:
            self.connecting.cancel()
        self.unsent.clear()
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _next_event(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.exchange: Exchange | None = None
        self._on_idle, self._parser = on_idle, httptools.HttpResponseParser(self)
        self._may_write = True
        self._header_bytes = 0

    def begin(self, exchange: Exchange) -> None:
        self.exchange, exchange.connection, self._header_bytes = exchange, self, 0
        if sum(map(len, exchange.unsent)) <= JOINED_BYTES:
            exchange.unsent[:] = [b"".join(exchange.unsent)]
        exchange.unsent.reverse()
        self._write()

    def _write(self) -> None:
        while self._may_write and self.exchange and self.exchange.unsent and not self.transport.is_closing():
            self.exchange.activity += 1
            self.transport.write(self.exchange.unsent.pop())

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._write()

    def data_received(self, data: bytes) -> None:
        if exchange := self.exchange:
            exchange.activity, exchange.resend = exchange.activity + 1, None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._break(f"its response is not valid HTTP: {error}")
        if exchange and not exchange.status:
            self._header_bytes += len(data)
            if self._header_bytes > MOST_HEADER_BYTES:
                self._break("its headers are too long")

    def connection_lost(self, exc: Exception | None) -> None:
        if exchange := self.exchange:
            is_framed = b"content-length" in exchange.headers or b"transfer-encoding" in exchange.headers
            if exchange.status and not is_framed and exc is None:
                exchange.end()  # such a body ends with its connection
            elif exchange.resend and exchange.resend():
                self.exchange = exchange.connection = exchange.resend = None
            else:
                self._break(f"the connection broke: {exc}" if exc else "it closed the connection")

    def _break(self, why: str) -> None:
        if self.exchange:
            self.exchange.fail(ConnectionFailed(why))
        self.transport.abort()

    # What the parser calls. Data that no request has asked for fails an assertion, which closes the connection.

    def on_message_begin(self) -> None:
        assert self.exchange

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self.exchange
        self.exchange.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self.exchange
        if (status := self._parser.get_status_code()) >= 200:  # another response follows a 1xx
            self.exchange.status = status
            self.exchange.wake()

    def on_body(self, chunk: bytes) -> None:
        assert self.exchange
        self.exchange.add(chunk)

    def on_message_complete(self) -> None:
        assert self.exchange
        if not self.exchange.status:
            return
        exchange, self.exchange = self.exchange, None
        # An endpoint may answer before it has read the whole request, and the rest would then start the next one.
        if self._parser.should_keep_alive() and not exchange.unsent and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._on_idle(self)
        else:
            self.transport.abort()
        exchange.end()
