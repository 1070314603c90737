"""Opens a port with aiohttp, within the limits on what a connection can cost."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvpush_router.http.limits.connections import Connections
from kvpush_router.settings import MAX_HEADER_BYTES, MAX_HEADERS

log = logging.getLogger(__name__)

READ_BUFFER_BYTES = 2**15  # for each connection. These buffers are outside the budget, so they are kept small
UNSENT_BYTES = 2**16  # or the kernel would hold megabytes for each client that does not read
HANDSHAKE_SECONDS = 5  # for TLS. Until then a connection is not counted as unclaimed
LAST_WRITE_SECONDS = 0.25  # for the errors that end a drain


def _without_clients_bytes(record: logging.LogRecord) -> bool:
    """aiohttp quotes what it cannot parse, which may be a key or a prompt. Only the kind of error is kept."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args, record.exc_info = "a request is not valid HTTP: %s", (type(error).__name__,), None
    return True


_server_log = logging.getLogger("aiohttp.server")
_server_log.addFilter(_without_clients_bytes)


@asynccontextmanager
async def server_of(app: web.Application) -> AsyncIterator[web.Server]:
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # a client that leaves is noticed in every phase
        max_field_size=MAX_HEADER_BYTES,
        max_line_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADERS,
        auto_decompress=False,
        read_bufsize=READ_BUFFER_BYTES,
        shutdown_timeout=LAST_WRITE_SECONDS,
    )
    await runner.setup()
    assert runner.server
    try:
        yield runner.server
    finally:
        await runner.cleanup()


async def listen(
    connections: Connections, server: web.Server, host: str, port: int, tls: ssl.SSLContext | None
) -> asyncio.Server:
    listener = await asyncio.get_running_loop().create_server(
        partial(connections.new_connection, server),
        host or None,
        port,
        backlog=4096,
        ssl=tls,
        ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None,
    )
    for each in listener.sockets:  # connections inherit it
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    log.info("listening on %s:%d", host, port)
    return listener
