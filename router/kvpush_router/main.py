"""Runs a router until SIGTERM, then lets its requests finish."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing

import aiohttp

from kvpush_common.open_files import allow_most_open_files
from kvpush_router.http.listening import READ_BUFFER_BYTES, listen, server_of
from kvpush_router.http.tls import Certificate
from kvpush_router.model_router.server import Models, serving_models
from kvpush_router.request.http_pool import IDLE_SECONDS
from kvpush_router.router import Router
from kvpush_router.settings import Settings

log = logging.getLogger(__name__)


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
            servers = [await stack.enter_async_context(server_of(app)) for app, _, _ in ports]
            # Not aiohttp's own drain, which stops reading uploads, and waits for its timeout twice.
            stack.push_async_callback(router.drain.run, settings.drain_seconds)
            for server, (_, port, tls) in zip(servers, ports, strict=True):
                stack.enter_context(closing(await listen(router.connections, server, settings.host, port, tls)))
            yield router


async def run(settings: Settings, follow_members: Callable[[Router], Awaitable[object]]) -> None:
    """Serves until a signal arrives or `follow_members` ends. That function keeps the router's members up to date."""
    stop = _prepare_process()
    async with serving(settings) as router:
        following = asyncio.ensure_future(follow_members(router))
        following.add_done_callback(lambda _: stop.set())
        await stop.wait()
        log.info("draining")
    if following.done():
        following.result()  # a router that cannot follow its members must not live on
    following.cancel()


async def run_model_router(settings: Settings, models: Models) -> None:
    stop = _prepare_process()
    async with serving_models(settings, models):
        await stop.wait()
        log.info("draining")


def _prepare_process() -> asyncio.Event:
    """Returns what a signal to stop sets."""
    allow_most_open_files()  # each stream takes two or three
    # Requests make almost no cycles, and each full collection walks every open stream.
    gc.freeze()
    gc.set_threshold(20_000)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
