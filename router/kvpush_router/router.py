"""Wires the router's four packages together."""

from functools import partial

import aiohttp
from aiohttp import web

from kvpush_common.plan import Plan
from kvpush_router.api.monitoring import Monitoring
from kvpush_router.api.request import probe_request
from kvpush_router.api.server import Server
from kvpush_router.execution.attempt import Context
from kvpush_router.execution.client import EndpointClient
from kvpush_router.execution.generation import Generation
from kvpush_router.execution.probe import send_probe
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import PROBE_TOKENS
from kvpush_router.fleet.prober import Prober
from kvpush_router.metrics import Metrics
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import MAX_BODY_BYTES, Settings


class Router:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.settings, self.metrics, self.scheduler = settings, Metrics(), Scheduler(settings)
        self.fleet = Fleet(settings, session, self._on_fleet_change)
        self._context = Context(settings, EndpointClient(session, self.fleet), self.metrics)
        # A queued request may be waiting for a probe's result, or for its own patience with that probe to run out.
        self.prober = Prober(self.fleet, settings.probes_per_minute, self._send_probe, self.scheduler.queue.wake_first)

    def set_plan(self, plan: Plan | None) -> None:
        self.fleet.set_plan(plan)

    def application(self) -> web.Application:
        new_generation = partial(Generation, self._context, self.scheduler, self.fleet)
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.add_routes(Monitoring(self.fleet, self.prober, self.scheduler, self.metrics).routes())
        app.add_routes(Server(self.settings.api_key, self.metrics, new_generation).routes())
        return app

    def _on_fleet_change(self) -> None:
        self.metrics.plan_version.set(self.fleet.plan.version if self.fleet.plan else 0)
        self.prober.wake()
        self.scheduler.queue.wake_first()

    async def _send_probe(self, pair: Pair) -> bool:
        return await send_probe(self._context, pair, map(probe_request, PROBE_TOKENS), self.scheduler.queue.wake_first)
