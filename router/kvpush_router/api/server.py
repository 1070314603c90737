"""The handlers of the routes that engines serve. Each checks a request, runs its generation, and counts the result."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from kvpush_router.api.auth import is_authorized, unauthorized
from kvpush_router.api.errors import BadRequest, error_response
from kvpush_router.api.relay import relay, served_headers
from kvpush_router.api.request import ApiRequest, client_id_of, read_request
from kvpush_router.api.routes import ROUTES, Route
from kvpush_router.execution.generation import Generation
from kvpush_router.metrics import Metrics
from kvpush_router.scheduling.placement import Unservable
from kvpush_router.scheduling.queue import Overloaded

log = logging.getLogger(__name__)

CLIENT_LEFT = 499


@dataclass
class Server:
    api_key: str | None
    metrics: Metrics
    new_generation: Callable[[ApiRequest], Generation]

    def routes(self) -> list[web.RouteDef]:
        """The last one catches every other path, so add these after any others."""
        served = [web.route(route.method, route.path, self._handler(route)) for route in ROUTES]
        return [*served, web.route("*", "/{path:.*}", self._unlisted)]

    def _handler(self, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        route_label = re.sub(r":[^}]*", "", route.path)

        async def handle(http: web.Request) -> web.StreamResponse:
            status = 500
            self.metrics.active.inc()
            try:
                response = await self._serve(route, http)
                status = response.status
                return response
            except (asyncio.CancelledError, ConnectionError):
                status = CLIENT_LEFT
                raise
            finally:
                self.metrics.active.dec()
                self.metrics.requests.labels(route_label, status).inc()

        return handle

    async def _serve(self, route: Route, http: web.Request) -> web.StreamResponse:
        if not is_authorized(http, self.api_key):
            return unauthorized()
        began, client_id = time.monotonic(), client_id_of(http)
        try:
            # With no key of its own, the router leaves the check to engines that may have one.
            request = await read_request(route, http, client_id, passes_authorization=not self.api_key)
            async with self.new_generation(request) as generation:
                if log.isEnabledFor(logging.DEBUG):
                    _log_answer(route, client_id, generation)
                if generation.response.stream:
                    self.metrics.first_byte.observe(time.monotonic() - began)
                return await relay(http, request, generation, self.metrics)
        except (BadRequest, Overloaded, Unservable) as error:
            status = error.status if isinstance(error, BadRequest) else 429 if isinstance(error, Overloaded) else 503
            return error_response(status, str(error), {"X-Request-Id": client_id})

    async def _unlisted(self, http: web.Request) -> web.Response:
        if not is_authorized(http, self.api_key):
            return unauthorized()
        if allowed := [route.method for route in ROUTES if route.path == http.path]:
            return error_response(405, f"This route takes {allowed[0]}.", {"Allow": allowed[0]})
        return error_response(404, "The router does not serve this route.")


def _log_answer(route: Route, client_id: str, generation: Generation) -> None:
    ids = {"request_id": client_id, "engine_request_id": generation.attempt.id, "route": route.path}
    log.debug("answering", extra=ids | {"status": generation.response.status, **served_headers(generation.attempt)})
