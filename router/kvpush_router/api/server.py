"""The handlers of the routes that engines serve. Each checks a request, runs its generation, and reports the result."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from kvpush_router.api.auth import unauthorized
from kvpush_router.api.cors import answer_preflight, cors_headers, is_preflight
from kvpush_router.api.drain import Drain
from kvpush_router.api.errors import error_response
from kvpush_router.api.key_files import Keys
from kvpush_router.api.parser import Parser
from kvpush_router.api.parsing import Envelope
from kvpush_router.api.reply import ClientGone, Reply
from kvpush_router.api.report import CLIENT_LEFT, report_request
from kvpush_router.api.request import ApiRequest, client_id_of, headers_for_engines, priority_in
from kvpush_router.api.routes import ROUTES, Route
from kvpush_router.api.tracing import RequestTrace, Tracing
from kvpush_router.api.turns import Turns
from kvpush_router.api.upload import UploadStalled, receive_body
from kvpush_router.api.withheld import WITHHELD
from kvpush_router.budget import Budget, Lease
from kvpush_router.errors import Refusal
from kvpush_router.execution.attempt import Context
from kvpush_router.execution.generation import Generation
from kvpush_router.execution.record import Record
from kvpush_router.execution.timeline import Timeline
from kvpush_router.fleet.http_options import FollowedOptions


@dataclass
class Server:
    context: Context
    budget: Budget
    turns: Turns
    parser: Parser
    drain: Drain
    keys: Keys
    options: FollowedOptions
    tracing: Tracing
    new_generation: Callable[[ApiRequest, Lease, Record], Generation]
    is_suspended: Callable[[], bool]

    def add_to(self, app: web.Application) -> None:
        """The last route catches every other path, so call this after adding any others."""
        served = [web.route(route.method, route.path, self._handler(route)) for route in ROUTES]
        app.add_routes([*served, web.route("*", r"/{path:[\s\S]*}", self._unlisted)])
        app.on_response_prepare.append(self._add_cors_headers)

    def _handler(self, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        metrics = self.context.metrics

        async def handle(http: web.Request) -> web.StreamResponse:
            record, status = Record(client_id_of(http), Timeline(time.monotonic())), 500
            trace = self.tracing.begin(f"{route.method} {route.label}", http.headers)
            metrics.active.inc()
            try:
                response, status = await self._serve(route, http, record, trace)
                if self.drain.has_begun:
                    response.force_close()
                return response
            except (ClientGone, asyncio.CancelledError, ConnectionError) as error:
                status = 200 if record.is_complete else CLIENT_LEFT
                if isinstance(error, ClientGone):
                    raise asyncio.CancelledError from None  # as aiohttp itself ends a handler whose client has left
                raise
            finally:
                metrics.active.dec()
                metrics.requests.labels(route.label, status).inc()
                if status >= 500 and not self.is_suspended():
                    metrics.server_errors.inc()
                report_request(record, route.label, status, self.context, trace)

        return handle

    async def _serve(
        self, route: Route, http: web.Request, record: Record, trace: RequestTrace | None
    ) -> tuple[web.StreamResponse, int]:
        """Also returns the status to count, which keep-alives may have kept from the client's headers."""
        if (tenant := self.keys.tenant_of(http)) is None:
            return unauthorized(), 401
        record.tenant, record.generates, lease = tenant, route.codec.generates, Lease(self.budget, tenant)
        reply = Reply(http, route.codec, record, self.context, self.budget)
        try:
            async with self.drain.request():
                request = await self._read(route, http, record, lease, trace)
                record.timeline.read_at = time.monotonic()
                if request.is_streamed and (seconds := self.options.current.keep_alive_seconds):
                    reply.start_keep_alives(seconds)
                async with self.new_generation(request, lease, record) as generation:
                    if generation.response.events:
                        self.context.metrics.first_byte.observe(time.monotonic() - record.timeline.began_at)
                    return await reply.relay(generation), reply.status
        except Refusal as refusal:
            if isinstance(refusal, UploadStalled):
                self.context.metrics.stalled_clients.labels("upload").inc()
            record.refusal = str(refusal)
            return await reply.fail(refusal.status, str(refusal)), reply.status
        finally:
            reply.stop_keep_alives()
            lease.release()

    async def _read(
        self, route: Route, http: web.Request, record: Record, lease: Lease, trace: RequestTrace | None
    ) -> ApiRequest:
        settings = self.context.settings
        pieces = await receive_body(http, lease, self.context.clock, self.turns, settings)
        envelope = Envelope(dict(http.match_info), record.tenant, settings.isolate_tenant_caches, priority_in(http))
        summary, shared = await self.parser.parse(route.codec, pieces, envelope)
        headers = headers_for_engines(http, self.keys.are_needed, settings.has_tenants) | (
            trace.headers if trace else {}
        )
        target = route.engine_path or http.rel_url.raw_path_qs
        return ApiRequest(route, summary, shared, record.client_id, target, headers)

    async def _unlisted(self, http: web.Request) -> web.Response:
        if is_preflight(http):
            return answer_preflight(http, self.options.current)
        if self.keys.tenant_of(http) is None:
            return unauthorized()
        path = http.rel_url.raw_path
        if allowed := [route.method for route in ROUTES if route.matches(path)]:
            return error_response(405, f"This route takes {allowed[0]}.", {"Allow": allowed[0]})
        if any(route.matches(path.rstrip("/")) for route in ROUTES):
            location = http.rel_url.with_path(http.path.rstrip("/")).with_query(http.query)  # quoted anew
            to_root = "/".join([".."] * (path.count("/") - 1))  # so that a prefix which a gateway strips is kept
            return web.Response(status=307, headers={"Location": f"{to_root}{location}"})
        return error_response(404, f"The router does not serve this route. {WITHHELD.get(path, '')}".strip())

    async def _add_cors_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(cors_headers(http.headers.get("Origin"), self.options.current))
