"""The HTTP server: it checks each request, hands it to the dispatcher, and serves health and metrics."""

import asyncio
import hmac
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvpush_common.plan import Plan
from kvpush_connector.contract import Role
from kvpush_router.admission import Admission
from kvpush_router.body import Body
from kvpush_router.dispatch import Dispatcher
from kvpush_router.endpoints import ENDPOINTS, Endpoint
from kvpush_router.errors import Refusal, error_json
from kvpush_router.fleet import Fleet
from kvpush_router.legs import Call, Legs
from kvpush_router.metrics import Metrics
from kvpush_router.picker import Picker
from kvpush_router.prober import Prober
from kvpush_router.relay import relay
from kvpush_router.settings import MAX_BODY_BYTES, Settings

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
RETRY_AFTER_SECONDS = 1
PASSED_HEADERS = ("traceparent", "tracestate", "X-Session-ID", "X-Vllm-Priority", "anthropic-version", "anthropic-beta")
PLAIN_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": str(RETRY_AFTER_SECONDS)},
    503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
}


class Router:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.settings, self.picker, self.metrics = settings, Picker(bool(settings.probes_per_minute)), Metrics()
        self._admission = Admission(settings)
        self.fleet = Fleet(settings, session, self._on_fleet_change)
        legs = Legs(session, self.fleet)
        self._dispatcher = Dispatcher(settings, legs, self.picker, self._admission, self.metrics)
        self.prober = Prober(settings, legs, self.picker, self.metrics, self._admission.wake)
        self._started = False

    def set_plan(self, plan: Plan | None) -> None:
        self.picker.set_plan(plan)
        self.metrics.plan_version.set(plan.version if plan else 0)
        self.prober.wake()

    def _on_fleet_change(self) -> None:
        self.picker.set_engines(self.fleet.usable)
        self.prober.wake()
        self._admission.wake()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        for endpoint in ENDPOINTS:
            app.router.add_route(endpoint.method, endpoint.path, self._counted(endpoint))
        app.router.add_route("*", "/{path:.*}", self._unlisted)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        """Healthy once it has met and warmed its engines, even if there are none: a client deserves a 503."""
        if self.fleet.settled and not self._started:
            self._started = not (self.settings.probes_per_minute and self.prober.is_warming())
        return web.json_response(self._engine_counts(), status=200 if self._started else 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        for role, count in self._engine_counts().items():
            self.metrics.engines.labels(role).set(count)
        self.metrics.pairs.set(self.picker.count_working_pairs(time.monotonic()))
        self.metrics.queued.set(len(self._admission))
        self.metrics.keep_pairs_of(self.fleet.names())
        return web.Response(body=generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _unlisted(self, request: web.Request) -> web.Response:
        if not self._is_authorized(request):
            return _refuse(_UNAUTHORIZED)
        if allowed := [endpoint.method for endpoint in ENDPOINTS if endpoint.path == request.path]:
            return _refuse(Refusal(405, f"This route takes {allowed[0]}."), Allow=allowed[0])
        return _refuse(Refusal(404, "The router does not serve this route."))

    def _engine_counts(self) -> dict[str, int]:
        return {role: sum(engine.role is role for engine in self.fleet.usable) for role in Role}

    def _counted(self, endpoint: Endpoint) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        count = partial(self.metrics.requests.labels, re.sub(r":[^}]*", "", endpoint.path))

        async def handle(request: web.Request) -> web.StreamResponse:
            status = 500
            self.metrics.active.inc()
            try:
                response = await self._serve(endpoint, request)
                status = response.status
                return response
            except (asyncio.CancelledError, ConnectionError):
                status = CLIENT_LEFT
                raise
            finally:
                self.metrics.active.dec()
                count(status).inc()

        return handle

    async def _serve(self, endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
        began = time.monotonic()
        client_id = request.headers.get("X-Request-Id", "")
        if not PLAIN_ID.fullmatch(client_id):
            client_id = secrets.token_hex(16)
        try:
            if not self._is_authorized(request):
                return _refuse(_UNAUTHORIZED)
            call = await self._read(endpoint, request, client_id)
            async with self._dispatcher.serve(call) as (attempt, reply):
                if log.isEnabledFor(logging.DEBUG):
                    ids = {"request_id": client_id, "engine_request_id": attempt.id, "route": endpoint.path}
                    log.debug("answering", extra=ids | {"status": reply.status, **attempt.headers})
                if reply.rest:
                    self.metrics.first_byte.observe(time.monotonic() - began)
                return await relay(request, attempt, reply, self.metrics)
        except Refusal as refusal:
            return _refuse(refusal, **{"X-Request-Id": client_id})

    async def _read(self, endpoint: Endpoint, request: web.Request, client_id: str) -> Call:
        too_large = f"The request's body is larger than {MAX_BODY_BYTES // 2**20} MiB."
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise Refusal(413, too_large)
        try:
            body = Body(endpoint, await request.read())
        except web.HTTPRequestEntityTooLarge as error:
            raise Refusal(413, too_large) from error
        except web.RequestPayloadError as error:
            raise Refusal(400, "The request's body is cut short or wrongly encoded.") from error
        # With no key of its own, the router leaves the check to engines that may have one.
        passed = PASSED_HEADERS if self.settings.api_key else (*PASSED_HEADERS, "Authorization")
        headers = {name: value for name in passed if (value := request.headers.get(name)) and value.isascii()}
        stored = request.match_info.get("response_id") or body.value("previous_response_id")
        return Call(body, request.rel_url.raw_path_qs, headers, client_id, stored if isinstance(stored, str) else None)

    def _is_authorized(self, request: web.Request) -> bool:
        if self.settings.api_key is None:
            return True
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
        expected = self.settings.api_key.encode()
        return any(hmac.compare_digest(key.strip().encode(errors="replace"), expected) for key in offered)


_UNAUTHORIZED = Refusal(401, "A valid API key is needed, as `Authorization: Bearer KEY` or `X-Api-Key: KEY`.")


def _refuse(refusal: Refusal, **headers: str) -> web.Response:
    return web.Response(
        status=refusal.status,
        body=error_json(refusal.status, str(refusal)),
        content_type="application/json",
        headers=headers | ERROR_HEADERS.get(refusal.status, {}),
    )
