"""Writes the head of each request to an endpoint, and finds it a connection."""

import asyncio
import re
import ssl
import time
from collections import deque
from collections.abc import Mapping
from functools import cache, partial
from typing import NoReturn

from yarl import URL

from kvpush_router.codecs.parsing import Pieces
from kvpush_router.request.http_exchange import Connection, ConnectionFailed, Exchange

IDLE_SECONDS = 4  # below the five after which a plain vLLM closes a connection
SWEEP_SECONDS = 2
STALE_SECONDS = 1  # a reused connection that closes this soon, with no answer, was being closed already
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")

_default_tls = cache(ssl.create_default_context)  # it takes long to read the certificates


class HttpPool:
    def __init__(self) -> None:
        self._idle: dict[str, deque[tuple[float, Connection]]] = {}  # by base URL, the longest idle first

    def send(self, base_url: str, method: str, target: str, headers: Mapping[str, str], body: Pieces) -> Exchange:
        """Starts a request, and takes `body` over. A failure shows when the response is waited for."""
        first = f"{method} {target} HTTP/1.1", f"Host: {base_url.partition('://')[2]}"
        lines = [*first, *map(": ".join, headers.items()), f"Content-Length: {sum(map(len, body))}"]
        if CONTROL_CHARACTER.search("".join(lines)):
            raise ValueError("a header for an engine has a control character")
        body.insert(0, "\r\n".join([*lines, "\r\n"]).encode(errors="surrogateescape"))
        exchange, idle = Exchange(body), self._idle.get(base_url)
        while idle:
            since, connection = idle.pop()
            if time.monotonic() < since + IDLE_SECONDS and not connection.transport.is_closing():
                exchange.resend = partial(self._resend, base_url, exchange, list(body), time.monotonic())
                connection.begin(exchange)
                return exchange
            connection.transport.abort()
        exchange.connecting = asyncio.create_task(self._connect(base_url, exchange))
        return exchange

    async def close_idle_connections(self) -> NoReturn:
        """Closes those that are too old to use, and all of them when it is cancelled."""
        try:
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self._close_idle_since(time.monotonic() - IDLE_SECONDS)
        finally:
            self._close_idle_since(time.monotonic())

    def _close_idle_since(self, moment: float) -> None:
        for idle in self._idle.values():
            while idle and idle[0][0] <= moment:
                idle.popleft()[1].transport.abort()
        self._idle = {base_url: idle for base_url, idle in self._idle.items() if idle}

    def _keep(self, base_url: str, connection: Connection) -> None:
        self._idle.setdefault(base_url, deque()).append((time.monotonic(), connection))

    def _resend(self, base_url: str, exchange: Exchange, request: Pieces, sent_at: float) -> bool:
        """A server may close an idle connection just as it is reused, which says nothing about the server."""
        if time.monotonic() > sent_at + STALE_SECONDS:
            return False
        exchange.unsent[:] = request
        exchange.connecting = asyncio.create_task(self._connect(base_url, exchange, is_resend=True))
        return True

    async def _connect(self, base_url: str, exchange: Exchange, is_resend: bool = False) -> None:
        """If a resend is refused, the server has died, and may have had the request."""
        url, new_connection = URL(base_url), partial(Connection, partial(self._keep, base_url))
        tls = _default_tls() if url.scheme == "https" else None
        assert url.raw_host and url.port
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                new_connection, url.raw_host, url.port, ssl=tls
            )
        except OSError as error:
            exchange.connecting = None
            exchange.fail(ConnectionFailed(f"cannot connect: {error}", is_refused=not is_resend, errno=error.errno))
        else:
            exchange.connecting = None
            if connection.transport.is_closing():
                exchange.fail(ConnectionFailed("it closed the connection"))
            else:
                connection.begin(exchange)
