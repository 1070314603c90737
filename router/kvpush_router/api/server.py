"""The handlers of the routes that engines serve. Each checks a request, runs its generation, and counts the result."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from kvpush_router.api.auth import is_authorized, unauthorized
from kvpush_router.api.drain import Drain
from kvpush_router.api.errors import error_response
from kvpush_router.api.parser import Parser
from kvpush_router.api.reply import ClientGone, Reply, served_headers
from kvpush_router.api.request import ApiRequest, client_id_of, headers_for_engines
from kvpush_router.api.routes import ROUTES, Route
from kvpush_router.api.turns import Turns
from kvpush_router.api.upload import UploadStalled, receive_body
from kvpush_router.budget import Budget, Lease
from kvpush_router.errors import Refusal
from kvpush_router.execution.attempt import Context
from kvpush_router.execution.generation import Generation

log = logging.getLogger(__name__)

CLIENT_LEFT = 499


@dataclass
class Server:
    context: Context
    budget: Budget
    turns: Turns
    parser: Parser
    drain: Drain
    new_generation: Callable[[ApiRequest, Lease], Generation]
    is_suspended: Callable[[], bool]

    def routes(self) -> list[web.RouteDef]:
        """The last one catches every other path, so add these after any others."""
        served = [web.route(route.method, route.path, self._handler(route)) for route in ROUTES]
        return [*served, web.route("*", "/{path:.*}", self._unlisted)]

    def _handler(self, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        route_label = re.sub(r":[^}]*", "", route.path)

        async def handle(http: web.Request) -> web.StreamResponse:
            status = 500
            self.context.metrics.active.inc()
            try:
                response = await self._serve(route, http)
                status = response.status
                if self.drain.has_begun:
                    response.force_close()
                return response
            except ClientGone:
                status = CLIENT_LEFT
                raise asyncio.CancelledError from None  # as aiohttp itself ends a handler whose client has left
            except (asyncio.CancelledError, ConnectionError):
                status = CLIENT_LEFT
                raise
            finally:
                self.context.metrics.active.dec()
                self.context.metrics.requests.labels(route_label, status).inc()
                if status >= 500 and not self.is_suspended():
                    self.context.metrics.server_errors.inc()

        return handle

    async def _serve(self, route: Route, http: web.Request) -> web.StreamResponse:
        if not is_authorized(http, self.context.settings.api_key):
            return unauthorized()
        began, client_id, lease = time.monotonic(), client_id_of(http), Lease(self.budget)
        reply = Reply(http, route.codec, client_id, self.context, self.budget)
        try:
            async with self.drain.request():
                request = await self._read(route, http, client_id, lease)
                async with self.new_generation(request, lease) as generation:
                    if log.isEnabledFor(logging.DEBUG):
                        _log_answer(route, client_id, generation)
                    if generation.response.events:
                        self.context.metrics.first_byte.observe(time.monotonic() - began)
                    return await reply.relay(generation)
        except Refusal as refusal:
            if isinstance(refusal, UploadStalled):
                self.context.metrics.stalled_clients.labels("upload").inc()
            return await reply.fail(refusal.status, str(refusal))
        finally:
            lease.release()

    async def _read(self, route: Route, http: web.Request, client_id: str, lease: Lease) -> ApiRequest:
        settings = self.context.settings
        pieces = await receive_body(http, lease, self.context.clock, self.turns, settings)
        summary, shared = await self.parser.parse(route.codec, pieces, http.match_info)
        # With no key of its own, the router leaves the check to engines that may have one.
        headers = headers_for_engines(http, passes_authorization=not settings.api_key)
        return ApiRequest(route, summary, shared, client_id, http.rel_url.raw_path_qs, headers)

    async def _unlisted(self, http: web.Request) -> web.Response:
        if not is_authorized(http, self.context.settings.api_key):
            return unauthorized()
        if allowed := [route.method for route in ROUTES if route.path == http.path]:
            return error_response(405, f"This route takes {allowed[0]}.", {"Allow": allowed[0]})
        return error_response(404, "The router does not serve this route.")


def _log_answer(route: Route, client_id: str, generation: Generation) -> None:
    ids = {"request_id": client_id, "engine_request_id": generation.attempt.id, "route": route.path}
    log.debug("answering", extra=ids | {"status": generation.response.status, **served_headers(generation.attempt)})
