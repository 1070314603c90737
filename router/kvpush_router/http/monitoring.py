"""The routes at which the router reports on itself. They need no API key, and show outsiders nothing private."""

import time
from dataclasses import dataclass

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from kvpush_common.router_contract import REPORT_ROUTE, RouterReport
from kvpush_connector.contract import Role
from kvpush_router.budget import Budget
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.fleet.prober import Prober
from kvpush_router.http.errors import error_response
from kvpush_router.http.insiders import has_metrics_token, is_insider
from kvpush_router.http.key_files import Keys
from kvpush_router.http.limits.connections import claim_connection
from kvpush_router.request.peer_routers import SENDER_PARAMETER, USAGE_ROUTE, PeerRouters
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings
from kvpush_router.supervisor import Supervisor
from kvpush_router.telemetry.canary import CanaryMeter
from kvpush_router.telemetry.metrics import Metrics

LONGEST_WARMING_SECONDS = 60
STARTING = "The router is starting."


@dataclass
class Monitoring:
    settings: Settings
    fleet: Fleet
    prober: Prober
    scheduler: Scheduler
    metrics: Metrics
    supervisor: Supervisor
    budget: Budget
    keys: Keys
    peers: PeerRouters
    canary: CanaryMeter
    has_started: bool = False
    warm_by: float | None = None

    def routes(self) -> list[web.RouteDef]:
        handlers = {
            "/health": self._health,
            "/ready": self._ready,
            "/ping": self._ready,  # SageMaker's name for it
            "/metrics": self._metrics,
            REPORT_ROUTE: self._report,
        }
        posts = web.post("/ping", self._ready), web.post(USAGE_ROUTE, self._exchange_usage)
        return [*(web.get(path, handler) for path, handler in handlers.items()), *posts]

    async def _health(self, http: web.Request) -> web.Response:
        """Answers 200 from the time that the router has polled its first members and warmed their pairs.

        That is so even with no engines, because clients should then get the router's 503 and not a refused connection.
        It fails again only if a background task keeps failing.
        """
        if failing := self.supervisor.failing:
            return error_response(503, f"The router's {failing[0]} keeps failing. Its log says why.")
        if self.fleet.settled and not self.has_started:
            self.warm_by = self.warm_by or time.monotonic() + LONGEST_WARMING_SECONDS
            is_warming = self.scheduler.probing and self.prober.is_warming()
            self.has_started = not is_warming or time.monotonic() > self.warm_by
        return web.json_response(self._usable_by_role(), status=200 if self.has_started else 503)

    async def _ready(self, http: web.Request) -> web.Response:
        """Answers 200 only if a request would be served now. It is for whatever chooses between zones."""
        refusal = self._refusal()
        return error_response(503, refusal) if refusal else web.json_response(self._usable_by_role())

    async def _report(self, http: web.Request) -> web.Response:
        """Tells the operator what this router can serve and reach. A router that is starting has no report yet."""
        if not is_insider(http, self.settings.internal_key):
            return error_response(403, "This route is for the operator. To read it, use kubectl port-forward.")
        if not self.has_started:
            return error_response(503, STARTING)
        demand = self.scheduler.demand.report(time.monotonic())
        report = RouterReport(self._refusal(), self.fleet.contacts(), demand, self.canary.report)
        return web.Response(body=msgspec.json.encode(report), content_type="application/json")

    async def _exchange_usage(self, http: web.Request) -> web.Response:
        """A router finds itself among the resource's routers, and is told so."""
        if http.query.get(SENDER_PARAMETER) == self.peers.own_id:
            return web.Response(status=204)
        if not is_insider(http, self.settings.internal_key):
            return error_response(403, "This route is for the resource's other routers.")
        claim_connection(http, "")
        try:
            return web.Response(body=self.peers.answer(await http.read()), content_type="application/json")
        except msgspec.DecodeError as error:
            return error_response(400, f"This is no router's usage: {error}")

    def _refusal(self) -> str | None:
        if not (self.has_started or self.fleet.settled):
            return STARTING
        now = time.monotonic()
        return self.keys.refusal or self.scheduler.placer.refusal(self.fleet.snapshot(now), now)

    async def _metrics(self, http: web.Request) -> web.Response:
        now, probing = time.monotonic(), self.scheduler.probing
        for role, count in self._usable_by_role().items():
            self.metrics.engines.labels(role).set(count)
            self.metrics.endpoints.labels(role).set(sum(endpoint.role is role for endpoint in self.fleet.usable))
        self.metrics.pairs.set(sum(pair.health.works(now, probing) for pair in self.fleet.snapshot(now).pairs()))
        self.metrics.count_loop_time()
        self.metrics.body_bytes.set(self.budget.used)
        self.metrics.queued.set(len(self.scheduler.queue))
        self.metrics.show_tenants(self.keys.keyring.tenants, self.scheduler.queue.counts())
        self.metrics.keep_pairs_of(self.fleet.names())
        page = self.metrics.page(self._tenants_shown_to(http))
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _tenants_shown_to(self, http: web.Request) -> list[str] | None:
        """A tenant's key shows that tenant's own series. None stands for all."""
        if tenant := self.keys.tenant_of(http):
            return [tenant]
        key = self.settings.internal_key
        return None if is_insider(http, key) or has_metrics_token(http, key) else []

    def _usable_by_role(self) -> dict[str, int]:
        """Counts engines. Outside Kubernetes, two that are no groups may have the same name, but not the same URL."""
        engines = {(each.role, (each.identity and each.identity.group) or each.url) for each in self.fleet.usable}
        return {role: sum(of is role for of, _ in engines) for role in Role}
