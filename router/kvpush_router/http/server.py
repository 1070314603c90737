"""The handlers of the routes that engines serve. `Server._handle` shows a request from top to bottom."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from aiohttp import web

from kvpush_router.budget import Budget, Lease
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.routes import ROUTES, Route
from kvpush_router.codecs.withheld import WITHHELD
from kvpush_router.errors import BadRequest, OverQuota, Refusal
from kvpush_router.fleet.http_options import FollowedOptions
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.http.auth import KEY_NEEDED
from kvpush_router.http.cors import answer_preflight, cors_headers, is_preflight
from kvpush_router.http.drain import Drain
from kvpush_router.http.errors import error_response
from kvpush_router.http.headers import client_id_of, headers_for_engines, priority_in, session_in
from kvpush_router.http.key_files import Keys
from kvpush_router.http.limits.connections import claim_connection
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.http.limits.parser import Parser
from kvpush_router.http.limits.upload import receive_body
from kvpush_router.http.reply import ClientGone, Reply
from kvpush_router.http.trailing_slash import redirect_without_slash
from kvpush_router.request.attempt import Context
from kvpush_router.request.generation import Generation
from kvpush_router.request.model_lists import ModelLists
from kvpush_router.request.quota_gate import QuotaGate
from kvpush_router.scheduling.quota import Claim
from kvpush_router.telemetry.record import CLIENT_LEFT, Record
from kvpush_router.telemetry.report import Reporter
from kvpush_router.telemetry.timeline import Timeline
from kvpush_router.telemetry.tracing import Tracing


@dataclass
class Server:
    context: Context
    budget: Budget
    loop_budget: LoopBudget
    parser: Parser
    drain: Drain
    keys: Keys
    quotas: QuotaGate
    options: FollowedOptions
    tracing: Tracing
    reporter: Reporter
    new_generation: Callable[[ApiRequest, Lease, Record], Generation]
    model_lists: ModelLists
    fleet: Fleet

    def add_to(self, app: web.Application) -> None:
        """The last route catches every other path, so call this after adding any others."""
        served = [web.route(route.method, route.path, partial(self._handle, route)) for route in ROUTES]
        app.add_routes([*served, web.route("*", r"/{path:[\s\S]*}", self._unlisted)])
        app.on_response_prepare.append(self._add_cors_headers)

    @cached_property
    def _anchors_key(self) -> bytes:
        key = self.context.settings.internal_key
        return key.derive("anchors") if key else b""

    async def _handle(self, route: Route, http: web.Request) -> web.StreamResponse:
        """Serves one request, from top to bottom."""
        trace = self.tracing.begin(f"{route.method} {route.label}", http.headers)
        record = Record(client_id_of(http), route.label, Timeline(time.monotonic()), trace)
        reply, lease, generation = Reply(http, route.codec, record, self.context, self.budget), None, None
        claim = None
        self.context.metrics.active.inc()
        try:
            try:
                self._check_key(route, http, record)
                lease = Lease(self.budget, record.tenant)  # for its body, and later its journal
                async with self.drain.request():
                    request = await self._read(route, http, record, lease)
                    if request.facts.stored_id and not request.facts.generates and self.fleet.is_stopped:
                        raise BadRequest("No response has that id, since the engines have been stopped.", 404)
                    claim = await self._check_quota(request, record)
                    if request.is_streamed and (seconds := self.options.current.keep_alive_seconds):
                        reply.start_keep_alives(seconds)
                    generation = self.new_generation(request, lease, record)
                    async with generation:  # it waits for its turn, and runs attempts until an engine answers
                        if generation.response.events:
                            self.context.metrics.first_byte.observe(time.monotonic() - record.timeline.began_at)
                        else:
                            await self._amend_whole_answer(route, http, generation)
                        if await reply.start(generation.response):
                            await generation.pass_on(reply)  # which resumes a stream that breaks off
            except Refusal as refusal:
                record.refusal = str(refusal)
                await reply.fail(refusal)
            record.status = reply.status
            if self.drain.has_begun:
                reply.response.force_close()
            return reply.response
        except (ClientGone, asyncio.CancelledError, ConnectionError) as error:
            if record.refusal:  # the router itself has cut the answer off
                record.status = reply.status
            else:
                record.status = 200 if generation and generation.history.is_complete else CLIENT_LEFT
            if isinstance(error, ClientGone):
                raise asyncio.CancelledError from None  # as aiohttp itself ends a handler whose client has left
            raise
        finally:
            reply.stop_keep_alives()
            if lease:
                lease.release()
            self._end(record, generation, claim)

    def _check_key(self, route: Route, http: web.Request, record: Record) -> None:
        if (tenant := self.keys.tenant_of(http)) is None:
            raise BadRequest(KEY_NEEDED, 401)
        record.tenant, record.generates = tenant, route.codec.generates
        claim_connection(http, tenant)

    async def _check_quota(self, request: ApiRequest, record: Record) -> Claim | None:
        try:
            claim = await self.quotas.admit(request.facts)
        except OverQuota as refusal:
            record.is_over_quota, record.quota_headers = True, refusal.headers
            raise
        if claim:
            record.quota_headers = self.quotas.ledger.headers(claim.tenant, time.monotonic())
        return claim

    async def _amend_whole_answer(self, route: Route, http: web.Request, generation: Generation) -> None:
        response = generation.response
        if response.rest is None and response.is_good:
            await generation.correct_whole_answer()
            if route.codec.lists_models:
                response.head = route.codec.select(await self.model_lists.complete(response.head), http.match_info)

    def _end(self, record: Record, generation: Generation | None, claim: Claim | None) -> None:
        metrics, record.timeline.ended_at = self.context.metrics, time.monotonic()
        metrics.active.dec()
        if claim:
            self.quotas.ledger.close(claim)
        metrics.request_series(record.route, record.status).inc()
        if record.status >= 500 and not self.fleet.intent.is_suspended:
            metrics.server_errors.inc()
        if record.status == CLIENT_LEFT and generation and generation.history.lacks_counts:
            self.context.supervisor.start("receipt", self._report_with_counts(record, generation, claim))
        else:
            self._report(record, generation, claim)

    async def _report_with_counts(self, record: Record, generation: Generation, claim: Claim | None) -> None:
        try:
            await generation.ask_for_counts()
        finally:
            self._report(record, generation, claim)

    def _report(self, record: Record, generation: Generation | None, claim: Claim | None) -> None:
        if generation:
            generation.settle()
        if claim:
            self.quotas.ledger.settle(claim, record.tokens.prompt + record.tokens.answer, time.monotonic())
        self.reporter.report(record)

    async def _read(self, route: Route, http: web.Request, record: Record, lease: Lease) -> ApiRequest:
        settings = self.context.settings
        pieces = await receive_body(http, lease, self.context.clock, self.loop_budget, settings)
        envelope = Envelope(
            dict(http.match_info), record.tenant, settings.isolate_tenant_caches, priority_in(http), session_in(http)
        )
        if record.tenant:
            envelope.anchors_key = self._anchors_key
        summary, shared = await self.parser.parse(route.codec, pieces, envelope)
        headers = headers_for_engines(http, self.keys.are_needed, settings.has_tenants) | (
            record.trace.headers if record.trace else {}
        )
        target = route.engine_path or http.rel_url.raw_path_qs
        record.timeline.read_at = time.monotonic()
        return ApiRequest(route, summary, shared, record.client_id, target, headers)

    async def _unlisted(self, http: web.Request) -> web.Response:
        if is_preflight(http):
            return answer_preflight(http, self.options.current)
        if self.keys.tenant_of(http) is None:
            return error_response(401, KEY_NEEDED)
        path = http.rel_url.raw_path
        if allowed := [route.method for route in ROUTES if route.matches(path)]:
            return error_response(405, f"This route takes {allowed[0]}.", {"Allow": allowed[0]})
        if (redirect := redirect_without_slash(http)) is not None:
            return redirect
        return error_response(404, f"The router does not serve this route. {WITHHELD.get(path, '')}".strip())

    async def _add_cors_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(cors_headers(http.headers.get("Origin"), self.options.current))
