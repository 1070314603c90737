"""Wires the router's four packages together."""

import time
from functools import partial

import aiohttp
from aiohttp import web

from kvpush_common.plan import Plan
from kvpush_connector.contract import PushTime
from kvpush_connector.load_report import LoadReport
from kvpush_router.api.drain import Drain
from kvpush_router.api.key_files import Keys
from kvpush_router.api.monitoring import Monitoring
from kvpush_router.api.parser import Parser
from kvpush_router.api.request import probe_request
from kvpush_router.api.server import Server
from kvpush_router.api.tracing import Tracing
from kvpush_router.api.turns import Turns
from kvpush_router.budget import Budget
from kvpush_router.clock import ResponsiveClock
from kvpush_router.execution.attempt import Context
from kvpush_router.execution.client import EndpointClient
from kvpush_router.execution.generation import Generation
from kvpush_router.execution.probe import send_probe
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.http_options import FollowedOptions
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import probe_sizes
from kvpush_router.fleet.prober import Prober
from kvpush_router.fleet.push_times import PushTimes
from kvpush_router.metrics import Metrics
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings
from kvpush_router.supervisor import Supervisor


class Router:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.settings, self.metrics, self.scheduler = settings, Metrics(), Scheduler(settings)
        self.clock, self.budget = ResponsiveClock(), Budget(settings.body_memory_mib * 2**20)
        self.supervisor = Supervisor(lambda task: self.metrics.task_failures.labels(task).inc())
        self.fleet = Fleet(settings, session, self.clock, self.supervisor, self._on_fleet_change, self._on_load)
        client = EndpointClient(session, self.fleet, self.clock, self.budget)
        self._context = Context(settings, client, self.metrics, self.clock, self.supervisor, self._on_push_times)
        self._turns, self.drain, self._push_times = Turns(), Drain(), PushTimes()
        self._parser, self.keys = Parser(self._turns), Keys(settings)
        self._options, self._tracing = FollowedOptions(settings), Tracing(self.supervisor)
        # A queued request may be waiting for a probe's result, or for its own patience with that probe to run out.
        self.prober = Prober(self.fleet, settings, self._send_probe, self.scheduler.queue.wake_first)

    def start(self) -> None:
        """Starts the background tasks."""
        self.supervisor.keep_running("clock", self.clock.run)
        self.supervisor.keep_running("monitor", self.fleet.run)
        self.supervisor.keep_running("engine connection sweeper", self._context.client.pool.close_idle_connections)
        self._tracing.follow(self._options.current)
        if self.settings.api_key_file or self.settings.has_tenants:
            self.supervisor.keep_running("key reader", self.keys.follow)
        if self.settings.probes_per_minute:
            self.supervisor.keep_running("prober", self.prober.run)

    async def close(self) -> None:
        await self.supervisor.close()
        await self._parser.close()
        await self._tracing.close()

    def set_plan(self, plan: Plan | None) -> None:
        self.fleet.set_plan(plan)

    def application(self) -> web.Application:
        new_generation = partial(Generation, self._context, self.scheduler, self.fleet)
        app = web.Application()
        monitoring = Monitoring(
            self.fleet, self.prober, self.scheduler, self.metrics, self.supervisor, self.budget, self.keys
        )
        app.add_routes(monitoring.routes())
        server = Server(
            self._context,
            self.budget,
            self._turns,
            self._parser,
            self.drain,
            self.keys,
            self._options,
            self._tracing,
            new_generation,
            lambda: self.fleet.is_suspended,
        )
        server.add_to(app)
        return app

    def _on_fleet_change(self) -> None:
        self.metrics.plan_version.set(self.fleet.plan.version if self.fleet.plan else 0)
        self._options.follow(self.fleet.usable)
        self._tracing.follow(self._options.current)
        self.prober.wake()
        self.scheduler.queue.wake_first()

    def _on_load(self, endpoint: Endpoint, report: LoadReport, asked_at: float) -> None:
        self.scheduler.learn_load(endpoint, report, asked_at, time.monotonic())

    def _on_push_times(self, prefill: Endpoint, pushes: list[PushTime]) -> None:
        now = time.monotonic()
        for pair in self._push_times.learn(self.fleet.snapshot(now), prefill, pushes, now):
            self.metrics.count_slow_push(pair)
            self.prober.wake()

    async def _send_probe(self, pair: Pair) -> bool:
        requests = map(probe_request, probe_sizes(pair))
        return await send_probe(self._context, pair, requests, self.scheduler.queue.wake_first)
