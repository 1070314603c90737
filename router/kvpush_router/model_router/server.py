"""Reads each request, and chooses the resources that may serve it."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from kvpush_router.budget import Budget, Lease
from kvpush_router.clock import ResponsiveClock
from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.routes import ROUTES, Route
from kvpush_router.errors import BadRequest, Refusal, Unservable
from kvpush_router.http.drain import Drain
from kvpush_router.http.errors import error_response
from kvpush_router.http.headers import session_in
from kvpush_router.http.limits.connections import Connections, announce_closing, claim_connection, track_requests
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.http.limits.parser import Parser
from kvpush_router.http.limits.upload import LARGE_BYTES, receive_body
from kvpush_router.http.listening import listen, server_of
from kvpush_router.http.trailing_slash import redirect_without_slash
from kvpush_router.model_router.forwarding import UNREACHABLE, Body, Forwarder, open_session
from kvpush_router.model_router.keys import KeyChecks
from kvpush_router.settings import MAX_BODY_BYTES, Settings
from kvpush_router.supervisor import Supervisor

KEY_GROUPS = 1024  # the budget keeps a count for each, and clients may send any number of wrong keys
Models = Mapping[str, Sequence[str]]  # the URLs of the Services that serve each


class ModelRouter:
    def __init__(self, settings: Settings, models: Models, session: aiohttp.ClientSession) -> None:
        self._settings, self._models, self._started_at = settings, models, int(time.time())
        self._urls = list(dict.fromkeys(url for urls in models.values() for url in urls))
        self.clock, self._budget = ResponsiveClock(), Budget(settings.body_memory_mib * 2**20)
        self._loop_budget, self.drain = LoopBudget(), Drain()
        self._keys, self._forwarder = (
            KeyChecks(self._urls, session, self.clock),
            Forwarder(session, self.clock, settings),
        )
        self.parser = Parser(self._loop_budget)
        self.connections = Connections(self._budget, self.clock, settings.client_stall_seconds)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[track_requests])
        app.router.add_get("/health", _health)
        for route in ROUTES:
            if route.method == "POST" or "/v1/" in route.path:
                app.router.add_route(route.method, route.path, partial(self._handle, self._handler_of(route)))
        app.router.add_route("*", r"/{path:[\s\S]*}", partial(self._handle, self._unlisted))
        app.on_response_prepare.append(announce_closing)
        return app

    def _handler_of(self, route: Route) -> Handler:
        if route.codec.lists_models:
            return self._list
        names_a_stored_response = "{" in route.path
        return self._by_stored_id if names_a_stored_response else partial(self._by_model, route.codec)

    async def _handle(self, handler: Handler, http: web.Request) -> web.StreamResponse:
        try:
            claim_connection(http, "")
            async with self.drain.request():
                response = await handler(http)
        except Refusal as refusal:
            if http.writer.output_size and http.transport:  # the drain has run out in the middle of an answer
                http.transport.abort()
            response = error_response(refusal.status, str(refusal), await self._keys.cors_headers(http))
        if self.drain.has_begun:
            response.force_close()
        return response

    async def _by_model(self, codec: Codec, http: web.Request) -> web.StreamResponse:
        """A large body needs a key before it gets room, and one key's bodies get only a part of that."""
        is_large = (http.content_length or MAX_BODY_BYTES) > LARGE_BYTES or "Content-Encoding" in http.headers
        if is_large:
            await self._keys.need_key(http)
        key = http.headers.get("Authorization") or http.headers.get("X-Api-Key")
        lease = Lease(self._budget, str(hash(key) % KEY_GROUPS) if key else "")
        try:
            body = await receive_body(http, lease, self.clock, self._loop_budget, self._settings)
            summary, _ = await self.parser.parse(codec, list(body), Envelope(session=session_in(http)))
            if (model := summary.model) is None or model not in self._models:
                await self._keys.need_key(http)
                what = "The request names no model" if model is None else f"The model {model[:100]!r} does not exist"
                raise BadRequest(f"{what}. /v1/models lists them.", 400 if model is None else 404)
            prefix = summary.facts.prefix
            urls = self._forwarder.backends.in_order(
                self._models[model], prefix.session or prefix.own_anchor, time.monotonic()
            )
            answer = await self._forwarder.ask(urls, http, Body(body, lease))
            body.clear()
        finally:
            lease.release()
        return await self._forwarder.pass_on(answer, http)

    async def _by_stored_id(self, http: web.Request) -> web.StreamResponse:
        """A stored response is asked for with no model, so each resource that takes the key is asked in turn."""
        urls, lost = await self._keys.taking_the_key(http)
        for url in urls:
            if (answer := await self._forwarder.ask([url], http)).status not in (404, 503):
                return await self._forwarder.pass_on(answer, http)
            lost += [url] * (answer.status == 503)
            answer.close()
        raise Unservable(UNREACHABLE) if lost else BadRequest("No response has that id.", 404)

    async def _list(self, http: web.Request) -> web.StreamResponse:
        urls, lost = await self._keys.taking_the_key(http)
        entry = {"object": "model", "created": self._started_at, "owned_by": "kvpush"}
        models = {name: {"id": name, **entry} for name, own in self._models.items() if not set(own).isdisjoint(urls)}
        if (wanted := http.match_info.get("model")) and wanted not in models:
            if not set(lost).isdisjoint(self._models.get(wanted, ())):
                raise Unservable(UNREACHABLE)
            raise BadRequest(f"The model {wanted[:100]!r} does not exist.", 404)
        listed = models[wanted] if wanted else {"object": "list", "data": [*models.values()]}
        return web.json_response(listed, headers=await self._keys.cors_headers(http))

    async def _unlisted(self, http: web.Request) -> web.StreamResponse:
        if http.method == "OPTIONS":  # a browser's preflight, which names no model
            return await self._forwarder.pass_on(await self._forwarder.ask(self._urls, http), http)
        if (redirect := redirect_without_slash(http)) is not None:
            redirect.headers.update(await self._keys.cors_headers(http))
            return redirect
        raise BadRequest("The model router does not serve this route.", 404)


async def _health(_: web.Request) -> web.Response:
    return web.Response()


@asynccontextmanager
async def serving_models(settings: Settings, models: Models) -> AsyncIterator[ModelRouter]:
    async with AsyncExitStack() as stack:
        router = ModelRouter(settings, models, await stack.enter_async_context(open_session()))
        supervisor = Supervisor(lambda _: None)
        stack.push_async_callback(supervisor.close)
        stack.push_async_callback(router.parser.close)
        supervisor.keep_running("clock", router.clock.run)
        supervisor.keep_running("connection sweeper", router.connections.close_stalled)
        server = await stack.enter_async_context(server_of(router.application()))
        stack.push_async_callback(router.drain.run, settings.drain_seconds)
        stack.enter_context(closing(await listen(router.connections, server, settings.host, settings.port, None)))
        yield router
