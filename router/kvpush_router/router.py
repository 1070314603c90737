"""Wires the router's packages together."""

import time
from collections.abc import Sequence
from functools import partial

import aiohttp
from aiohttp import web

from kvpush_connector.contract import Identity
from kvpush_connector.transfer_params import PushTime
from kvpush_router.budget import Budget
from kvpush_router.clock import ResponsiveClock
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.http_options import FollowedOptions
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.fleet.prober import Prober
from kvpush_router.fleet.push_times import PushTimes
from kvpush_router.http.drain import Drain
from kvpush_router.http.key_files import Keys
from kvpush_router.http.limits.connections import Connections, announce_closing, track_requests
from kvpush_router.http.limits.loop_budget import LoopBudget
from kvpush_router.http.limits.parser import Parser
from kvpush_router.http.monitoring import Monitoring
from kvpush_router.http.server import Server
from kvpush_router.request.attempt import Context
from kvpush_router.request.client import EndpointClient
from kvpush_router.request.dead_connections import DeadConnections
from kvpush_router.request.generation import Generation
from kvpush_router.request.model_lists import ModelLists
from kvpush_router.request.peer_routers import PeerRouters
from kvpush_router.request.probe import send_probe
from kvpush_router.request.quota_gate import QuotaGate
from kvpush_router.request.waits import Waits
from kvpush_router.scheduling.quota import QuotaLedger
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings
from kvpush_router.supervisor import Supervisor
from kvpush_router.telemetry.canary import CanaryMeter
from kvpush_router.telemetry.metrics import Metrics
from kvpush_router.telemetry.report import Reporter
from kvpush_router.telemetry.tracing import Tracing


class Router:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.settings, self.metrics, self.scheduler = settings, Metrics(), Scheduler(settings)
        self.clock, self.budget = ResponsiveClock(), Budget(settings.body_memory_mib * 2**20)
        self.supervisor = Supervisor(lambda task: self.metrics.task_failures.labels(task).inc())
        waits = self._waits = Waits()
        demand = self.scheduler.demand
        self._reporter = Reporter(settings, self.metrics, demand.count_ended, demand.count_cache_use, CanaryMeter())
        self.fleet = Fleet(
            settings,
            session,
            self.clock,
            self.supervisor,
            self._on_fleet_change,
            self._on_report,
            self._on_leaving,
            waits.cut_short,
        )
        client = EndpointClient(session, self.fleet, waits, self.clock, self.budget)
        token_seconds = self._reporter.token_seconds
        self._context = Context(
            settings, client, self.metrics, self.clock, self.supervisor, self._on_push_times, token_seconds
        )
        self._loop_budget, self.drain, self._push_times = LoopBudget(), Drain(), PushTimes()
        self._parser, self.keys = Parser(self._loop_budget), Keys(settings)
        self._options, self._tracing = FollowedOptions(settings), Tracing(self.supervisor)
        # A queued request may be waiting for a probe's result, or for its own patience with that probe to run out.
        wake = self.scheduler.queue.wake_first
        self.prober = Prober(self.fleet, settings, partial(send_probe, self._context, on_room=wake), wake)
        self.connections = Connections(self.budget, self.clock, settings.client_stall_seconds)
        self._dead_connections = DeadConnections(client, waits, self.clock)
        ledger = QuotaLedger(settings.tenant_quotas)
        self.peers = PeerRouters(ledger, settings.internal_key, session, self.clock, self.supervisor)
        self._quotas = QuotaGate(ledger, self.peers, self.scheduler)
        self._monitoring = Monitoring(
            settings,
            self.fleet,
            self.prober,
            self.scheduler,
            self.metrics,
            self.supervisor,
            self.budget,
            self.keys,
            self.peers,
            self._reporter.canary,
        )

    def start(self) -> None:
        """Starts the background tasks."""
        self.supervisor.keep_running("clock", self.clock.run)
        self.supervisor.keep_running("monitor", self.fleet.run)
        self.supervisor.keep_running("engine connection sweeper", self._context.client.pool.close_idle_connections)
        self.supervisor.keep_running("connection sweeper", self.connections.close_stalled)
        self.supervisor.keep_running("dead connection finder", self._dead_connections.run)
        self._tracing.follow(self._options.current)
        if self.settings.api_key_file or self.settings.has_tenants:
            self.supervisor.keep_running("key reader", self.keys.follow)
        if self.settings.tenant_quotas:
            self.supervisor.keep_running("quota exchange", self.peers.run)
        if self.settings.has_probes:
            self.supervisor.keep_running("prober", self.prober.run)

    async def close(self) -> None:
        await self.peers.take_leave()
        await self.supervisor.close()
        await self._parser.close()
        await self._tracing.close()

    def monitoring_application(self) -> web.Application:
        app = web.Application(middlewares=[track_requests])
        app.add_routes(self._monitoring.routes())
        app.on_response_prepare.append(announce_closing)
        return app

    def application(self) -> web.Application:
        new_generation = partial(Generation, self._context, self.scheduler, self.fleet)
        app = self.monitoring_application()
        server = Server(
            self._context,
            self.budget,
            self._loop_budget,
            self._parser,
            self.drain,
            self.keys,
            self._quotas,
            self._options,
            self._tracing,
            self._reporter,
            new_generation,
            ModelLists(self._context.client, self.fleet),
            self.fleet,
        )
        server.add_to(app)
        return app

    def _on_fleet_change(self) -> None:
        self.metrics.plan_version.set(self.fleet.plan.version if self.fleet.plan else 0)
        self._options.follow(self.fleet.usable)
        self._reporter.canary.follow(self.fleet.intent.canary)
        self._tracing.follow(self._options.current)
        self.prober.wake()
        self.scheduler.placer.caches.keep_only(self.fleet.endpoints())
        self.scheduler.queue.wake_first()

    def _on_report(self, endpoint: Endpoint, identity: Identity, asked_at: float) -> None:
        if identity.load:
            self.scheduler.learn_load(endpoint, identity.load, asked_at, time.monotonic())
        if identity.cache:
            self.scheduler.learn_cache(endpoint, identity.cache, asked_at)

    def _on_leaving(self, endpoint: Endpoint) -> None:
        heirs = self.scheduler.heirs_of(endpoint, self.fleet.snapshot(time.monotonic()))
        self.supervisor.start("hand-over", self._context.client.name_heirs(endpoint, heirs))
        if endpoint.is_draining:
            self._waits.hand_over(endpoint)

    def _on_push_times(self, prefill: Endpoint, pushes: Sequence[PushTime]) -> None:
        now = time.monotonic()
        for pair in self._push_times.learn(self.fleet.snapshot(now), prefill, pushes, now):
            self.metrics.count_slow_push(pair)
            self.prober.wake()
