"""Runs a router until SIGTERM, then lets its requests finish."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvpush_common.open_files import allow_most_open_files
from kvpush_router.http.limits.connections import Connections
from kvpush_router.http.tls import Certificate
from kvpush_router.request.http_pool import IDLE_SECONDS
from kvpush_router.router import Router
from kvpush_router.settings import MAX_HEADER_BYTES, MAX_HEADERS, Settings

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
async def serving(settings: Settings) -> AsyncIterator[Router]:
    """Serves within the block. The router has no members until they are given to `router.fleet.set_members`."""
    pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS)
    async with aiohttp.ClientSession(
        connector=pool,
        timeout=aiohttp.ClientTimeout(total=None),  # the fleet's monitor ends a wait on a silent engine
        read_bufsize=READ_BUFFER_BYTES,
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        router, cert_file, key_file = Router(settings, session), settings.tls_cert_file, settings.tls_key_file
        certificate = Certificate(cert_file, key_file) if cert_file and key_file else None
        ports = [(router.application(), settings.port, certificate.context if certificate else None)]
        if settings.monitoring_port:
            ports.append((router.monitoring_application(), settings.monitoring_port, None))
        async with AsyncExitStack() as stack:
            stack.push_async_callback(router.close)
            router.start()
            if certificate:
                router.supervisor.keep_running("certificate reader", certificate.follow)
            servers = [await stack.enter_async_context(_server_of(app)) for app, _, _ in ports]
            # Not aiohttp's own drain, which stops reading uploads, and waits for its timeout twice.
            stack.push_async_callback(router.drain.run, settings.drain_seconds)
            for server, (_, port, tls) in zip(servers, ports, strict=True):
                stack.enter_context(closing(await _listen(router.connections, server, settings.host, port, tls)))
            yield router


@asynccontextmanager
async def _server_of(app: web.Application) -> AsyncIterator[web.Server]:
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


async def _listen(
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


async def run(settings: Settings, follow_members: Callable[[Router], Awaitable[object]]) -> None:
    """Serves until a signal arrives or `follow_members` ends. That function keeps the router's members up to date."""
    allow_most_open_files()  # each stream takes two or three
    # Requests make almost no cycles, and each full collection walks every open stream.
    gc.freeze()
    gc.set_threshold(20_000)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(settings) as router:
        following = asyncio.ensure_future(follow_members(router))
        following.add_done_callback(lambda _: stop.set())
        await stop.wait()
        log.info("draining")
    if following.done():
        following.result()  # a router that cannot follow its members must not live on
    following.cancel()
