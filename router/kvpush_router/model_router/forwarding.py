"""Sends a request to the first resource that can serve it, and passes its answer on as it comes."""

import logging
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import cast

import aiohttp
from aiohttp import web
from aiohttp.http import StreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from kvpush_common.logs import describe_error
from kvpush_router.budget import Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.codecs.parsing import Pieces
from kvpush_router.errors import Unservable
from kvpush_router.http.headers import is_plain
from kvpush_router.http.listening import READ_BUFFER_BYTES
from kvpush_router.model_router.backends import Backends
from kvpush_router.settings import MAX_HEADER_BYTES, Settings

log = logging.getLogger(__name__)

CONNECT_SECONDS, CONNECT_TRIES = 2, 3
SILENCE_SECONDS = 15  # of a router's machine, after which its connections are given up
# These describe one connection, or a body as it was before it was decompressed.
OWN_HEADERS = {"connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host", "date"}
BODY_HEADERS = {"content-length", "content-encoding"}
UNREACHABLE = "The model's routers do not answer. Try again shortly."


class Body:
    """Once sent, it is kept only in case another resource must be asked, and gives way if memory is short."""

    def __init__(self, pieces: Pieces, lease: Lease) -> None:
        self.pieces, self._lease = pieces, lease

    def hold(self) -> bool:
        """Says whether it is still there."""
        self._lease.make_required()
        return bool(self.pieces)

    async def read(self) -> AsyncIterator[bytes]:
        for piece in filter(None, self.pieces):
            yield piece
        if self._lease.size:  # and the request has not ended meanwhile
            self._lease.make_required()
            self._lease.make_optional(self.pieces.clear)


class Forwarder:
    def __init__(self, session: aiohttp.ClientSession, clock: ResponsiveClock, settings: Settings) -> None:
        self._session, self._clock, self._settings, self.backends = session, clock, settings, Backends()

    async def ask(self, urls: Sequence[str], http: web.Request, body: Body | None = None) -> aiohttp.ClientResponse:
        """Asks each in turn, until one can serve. The last one's 503 is passed on, since it says why none could."""
        for place, url in enumerate(urls, 1):
            if body and not body.hold():
                break
            try:
                answer = await self._send(url, http, body)
            except aiohttp.ClientError as error:
                log.warning("a model's routers do not answer", extra={"url": url, "error": describe_error(error)})
            else:
                if answer.status != 503:
                    self.backends.note_answer(url)
                if answer.status != 503 or place == len(urls):
                    return answer
                answer.close()
            self.backends.note_failure(url, time.monotonic())
        raise Unservable(UNREACHABLE)

    async def _send(self, url: str, http: web.Request, body: Body | None) -> aiohttp.ClientResponse:
        """A Service may still list a router that has just died, so a connection that is refused is made again."""
        target, headers = URL(url + http.rel_url.raw_path_qs, encoded=True), for_routers(http)
        if body:
            headers["Content-Length"] = str(sum(map(len, body.pieces)))
        send = partial(self._session.request, http.method, target, headers=headers, allow_redirects=False)
        for _ in range(CONNECT_TRIES - 1):
            with suppress(aiohttp.ClientConnectorError):
                return await send(data=body and body.read())
        return await send(data=body and body.read())

    async def pass_on(self, answer: aiohttp.ClientResponse, http: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(status=answer.status, headers=_without(answer.headers, OWN_HEADERS))
        with closing(answer):
            try:
                writer = cast(StreamWriter, await response.prepare(http))
                async for piece in answer.content.iter_any():
                    await writer.write(piece, drain=False)
                    if http.protocol.writing_paused:
                        async with self._clock.timeout(self._settings.client_stall_seconds):
                            await writer.drain()
            except (aiohttp.ClientError, ConnectionError, TimeoutError):
                if http.transport:
                    http.transport.abort()  # which shows the client that the answer is not whole
        return response


def open_session() -> aiohttp.ClientSession:
    """Each request has a connection of its own, so that a Service spreads them over its routers."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_watched_socket),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        read_bufsize=READ_BUFFER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """An answer may rightly be silent for minutes, so only the kernel can tell that its zone is gone."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, SILENCE_SECONDS // 3)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 2)
    return connection


def _without(headers: CIMultiDictProxy[str], names: set[str]) -> CIMultiDict[str]:
    kept = ((name, value) for name, value in headers.items() if name.lower() not in names)
    return CIMultiDict((name, value) for name, value in kept if is_plain(value))


def for_routers(http: web.Request) -> CIMultiDict[str]:
    return _without(http.headers, OWN_HEADERS | BODY_HEADERS)
