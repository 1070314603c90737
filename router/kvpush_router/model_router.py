"""`kvpush model-router`: passes each request on to the resource that serves the model which its body names.

An HTTPRoute cannot read a body, so several models need this to share one base URL. Nor can it fail over. So if several
resources serve one model, as in two zones, a request that one cannot serve goes to the next. Keys and quotas stay with
each resource's routers. It has the same bounds on what a client can cost as they have.
"""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import cast

import aiohttp
from aiohttp import web
from aiohttp.http import StreamWriter
from aiohttp.typedefs import Handler
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from kvpush_common.logs import describe_error
from kvpush_router.budget import Budget, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.parsing import Pieces
from kvpush_router.codecs.routes import ROUTES
from kvpush_router.errors import BadRequest, Refusal, Unservable
from kvpush_router.fleet.backends import Backends
from kvpush_router.http.auth import KEY_NEEDED
from kvpush_router.http.drain import Drain
from kvpush_router.http.errors import error_response
from kvpush_router.http.headers import session_in
from kvpush_router.http.limits.connections import Connections, announce_closing, claim_connection, track_requests
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.http.limits.parser import Parser
from kvpush_router.http.limits.upload import LARGE_BYTES, receive_body
from kvpush_router.http.listening import READ_BUFFER_BYTES, listen, server_of
from kvpush_router.settings import MAX_BODY_BYTES, MAX_HEADER_BYTES, Settings
from kvpush_router.supervisor import Supervisor

log = logging.getLogger(__name__)

CONNECT_SECONDS, CONNECT_TRIES = 2, 3
SILENCE_SECONDS = 15  # of a router's machine, after which its connections are given up
KEY_CHECK_PATH = "/v1/kvpush-key-check"  # a router answers 401 or 404 to what it does not serve, and wakes no engine
# These describe one connection, or a body as it was before it was decompressed.
OWN_HEADERS = {"connection", "keep-alive", "transfer-encoding", "te", "trailer", "upgrade", "expect", "host", "date"}
BODY_HEADERS = {"content-length", "content-encoding"}
UNREACHABLE = "The model's routers do not answer. Try again shortly."
KEY_GROUPS = 1024  # the budget keeps a count for each, and clients may send any number of wrong keys
Models = Mapping[str, Sequence[str]]  # the URLs of the Services that serve each


class _Body:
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


class ModelRouter:
    def __init__(self, settings: Settings, models: Models, session: aiohttp.ClientSession) -> None:
        self._settings, self._models, self._session = settings, models, session
        self._urls, self._started_at = (
            list(dict.fromkeys(url for urls in models.values() for url in urls)),
            int(time.time()),
        )
        self.clock, self._budget = ResponsiveClock(), Budget(settings.body_memory_mib * 2**20)
        self._loop_budget, self.drain, self._backends = LoopBudget(), Drain(), Backends()
        self.parser = Parser(self._loop_budget)
        self.connections = Connections(self._budget, self.clock, settings.client_stall_seconds)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[track_requests])
        app.router.add_get("/health", _health)
        for route in ROUTES:
            handler = (
                self._list
                if route.codec.lists_models
                else self._by_stored_id
                if "{" in route.path
                else partial(self._by_model, route.codec)
            )
            if route.method == "POST" or "/v1/" in route.path:
                app.router.add_route(route.method, route.path, partial(self._handle, handler))
        app.router.add_route("*", r"/{path:[\s\S]*}", partial(self._handle, self._unlisted))
        app.on_response_prepare.append(announce_closing)
        return app

    async def _handle(self, handler: Handler, http: web.Request) -> web.StreamResponse:
        try:
            claim_connection(http, "")
            async with self.drain.request():
                response = await handler(http)
        except Refusal as refusal:
            if http.writer.output_size and http.transport:  # the drain has run out in the middle of an answer
                http.transport.abort()
            response = error_response(refusal.status, str(refusal), await self._cors_headers(http))
        if self.drain.has_begun:
            response.force_close()
        return response

    async def _by_model(self, codec: Codec, http: web.Request) -> web.StreamResponse:
        """A large body needs a key before it gets room, and one key's bodies get only a part of that."""
        is_large = (http.content_length or MAX_BODY_BYTES) > LARGE_BYTES or "Content-Encoding" in http.headers
        if is_large:
            await self._need_key(http)
        key = http.headers.get("Authorization") or http.headers.get("X-Api-Key")
        lease = Lease(self._budget, str(hash(key) % KEY_GROUPS) if key else "")
        try:
            body = await receive_body(http, lease, self.clock, self._loop_budget, self._settings)
            summary, _ = await self.parser.parse(codec, list(body), Envelope(session=session_in(http)))
            if (model := summary.model) is None or model not in self._models:
                await self._need_key(http)
                what = "The request names no model" if model is None else f"The model {model[:100]!r} does not exist"
                raise BadRequest(f"{what}. /v1/models lists them.", 400 if model is None else 404)
            prefix = summary.facts.prefix
            urls = self._backends.in_order(self._models[model], prefix.session or prefix.own_anchor, time.monotonic())
            answer = await self._ask(urls, http, _Body(body, lease))
            body.clear()
        finally:
            lease.release()
        return await self._pass_on(answer, http)

    async def _by_stored_id(self, http: web.Request) -> web.StreamResponse:
        """A stored response is asked for with no model, so each resource that takes the key is asked in turn."""
        urls, lost = await self._taking_the_key(http)
        for url in urls:
            if (answer := await self._ask([url], http)).status not in (404, 503):
                return await self._pass_on(answer, http)
            lost += [url] * (answer.status == 503)
            answer.close()
        raise Unservable(UNREACHABLE) if lost else BadRequest("No response has that id.", 404)

    async def _list(self, http: web.Request) -> web.StreamResponse:
        urls, lost = await self._taking_the_key(http)
        entry = {"object": "model", "created": self._started_at, "owned_by": "kvpush"}
        models = {name: {"id": name, **entry} for name, own in self._models.items() if not set(own).isdisjoint(urls)}
        if (wanted := http.match_info.get("model")) and wanted not in models:
            if not set(lost).isdisjoint(self._models.get(wanted, ())):
                raise Unservable(UNREACHABLE)
            raise BadRequest(f"The model {wanted[:100]!r} does not exist.", 404)
        listed = models[wanted] if wanted else {"object": "list", "data": [*models.values()]}
        return web.json_response(listed, headers=await self._cors_headers(http))

    async def _unlisted(self, http: web.Request) -> web.StreamResponse:
        if http.method == "OPTIONS":  # a browser's preflight, which names no model
            return await self._pass_on(await self._ask(self._urls, http), http)
        raise BadRequest("The model router does not serve this route.", 404)

    async def _taking_the_key(self, http: web.Request) -> tuple[list[str], list[str]]:
        """Returns the resources that accept the client's key, and those that do not answer."""
        answers = await asyncio.gather(*(self._check_key(url, http) for url in self._urls))
        statuses = {url: answer and answer.status for url, answer in zip(self._urls, answers, strict=True)}
        lost = [url for url, status in statuses.items() if not status]
        if not (taking := [url for url, status in statuses.items() if status and status != 401]):
            raise Unservable(UNREACHABLE) if lost else BadRequest(KEY_NEEDED, 401)
        return taking, lost

    async def _need_key(self, http: web.Request) -> None:
        if not await self._first_check(http, lambda answer: answer.status != 401):
            await self._taking_the_key(http)  # which raises the right error

    async def _cors_headers(self, http: web.Request) -> dict[str, str]:
        """Returns a resource's, for an answer of its own."""
        answer = await self._first_check(http, lambda _: True) if "Origin" in http.headers else None
        headers = answer.headers.items() if answer else ()
        return {name: value for name, value in headers if name.startswith(("Access-Control-", "Vary"))}

    async def _first_check(
        self, http: web.Request, will_do: Callable[[aiohttp.ClientResponse], bool]
    ) -> aiohttp.ClientResponse | None:
        """It does not wait for the others, since one may be lost."""
        checks = [asyncio.ensure_future(self._check_key(url, http)) for url in self._urls]
        try:
            for check in asyncio.as_completed(checks):
                if (answer := await check) and will_do(answer):
                    return answer
            return None
        finally:
            for each in checks:
                each.cancel()

    async def _check_key(self, url: str, http: web.Request) -> aiohttp.ClientResponse | None:
        try:
            async with (
                self.clock.timeout(CONNECT_SECONDS),
                self._session.get(url + KEY_CHECK_PATH, headers=_for_routers(http)) as answer,
            ):
                return answer
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def _ask(self, urls: Sequence[str], http: web.Request, body: _Body | None = None) -> aiohttp.ClientResponse:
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
                    self._backends.note_answer(url)
                if answer.status != 503 or place == len(urls):
                    return answer
                answer.close()
            self._backends.note_failure(url, time.monotonic())
        raise Unservable(UNREACHABLE)

    async def _send(self, url: str, http: web.Request, body: _Body | None) -> aiohttp.ClientResponse:
        """A Service may still list a router that has just died, so a connection that is refused is made again."""
        target, headers = URL(url + http.rel_url.raw_path_qs, encoded=True), _for_routers(http)
        if body:
            headers["Content-Length"] = str(sum(map(len, body.pieces)))
        send = partial(self._session.request, http.method, target, headers=headers, allow_redirects=False)
        for _ in range(CONNECT_TRIES - 1):
            with suppress(aiohttp.ClientConnectorError):
                return await send(data=body and body.read())
        return await send(data=body and body.read())

    async def _pass_on(self, answer: aiohttp.ClientResponse, http: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(status=answer.status, headers=_without(answer.headers, OWN_HEADERS))
        with closing(answer):
            try:
                writer = cast(StreamWriter, await response.prepare(http))
                async for piece in answer.content.iter_any():
                    await writer.write(piece, drain=False)
                    if http.protocol.writing_paused:
                        async with self.clock.timeout(self._settings.client_stall_seconds):
                            await writer.drain()
            except (aiohttp.ClientError, ConnectionError, TimeoutError):
                if http.transport:
                    http.transport.abort()  # which shows the client that the answer is not whole
        return response


async def _health(_: web.Request) -> web.Response:
    return web.Response()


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
    return CIMultiDict((name, value) for name, value in kept if value.isascii() and value.isprintable())


def _for_routers(http: web.Request) -> CIMultiDict[str]:
    return _without(http.headers, OWN_HEADERS | BODY_HEADERS)


@asynccontextmanager
async def serving_models(settings: Settings, models: Models) -> AsyncIterator[ModelRouter]:
    """Each request has a connection of its own, so that a Service spreads them over its routers."""
    async with AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_watched_socket),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            read_bufsize=READ_BUFFER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        router, supervisor = (
            ModelRouter(settings, models, await stack.enter_async_context(session)),
            Supervisor(lambda _: None),
        )
        stack.push_async_callback(supervisor.close)
        stack.push_async_callback(router.parser.close)
        supervisor.keep_running("clock", router.clock.run)
        supervisor.keep_running("connection sweeper", router.connections.close_stalled)
        server = await stack.enter_async_context(server_of(router.application()))
        stack.push_async_callback(router.drain.run, settings.drain_seconds)
        stack.enter_context(closing(await listen(router.connections, server, settings.host, settings.port, None)))
        yield router
