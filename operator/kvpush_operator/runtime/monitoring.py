"""The operator's /health and /metrics."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvpush_common import labels
from kvpush_common.plan import PairState
from kvpush_connector.contract import Role
from kvpush_operator.observe.cache import Cache
from kvpush_operator.plan.repairs import CAUSES
from kvpush_operator.runtime.lease import Lease
from kvpush_operator.runtime.work_queue import WorkQueue

RESOURCE = ["namespace", "resource"]
STATUS_VALUES = {"True": 1, "False": 0, "Unknown": -1}


class OperatorMetrics(Collector):
    def __init__(self, cache: Cache, queue: WorkQueue, lease: Lease) -> None:
        self._cache, self._queue, self._lease = cache, queue, lease

    def collect(self) -> Iterable[Metric]:
        is_leader = self._lease.seconds_left() > 0
        yield GaugeMetricFamily("kvpush_operator_leader", "1 on the replica that holds the Lease.", is_leader)
        reconciles = CounterMetricFamily("kvpush_operator_reconciles", "Passes over a resource.", labels=["outcome"])
        for outcome, count in self._queue.outcomes.items():
            reconciles.add_metric([outcome], count)
        yield reconciles
        if is_leader:
            yield from self._resources()

    def _resources(self) -> Iterable[Metric]:
        conditions = GaugeMetricFamily(
            "kvpush_resource_condition",
            "1 if true, 0 if false, -1 if unknown.",
            labels=[*RESOURCE, "type", "reason"],
        )
        pairs = GaugeMetricFamily("kvpush_resource_pairs", "The plan's pairs, by state.", labels=[*RESOURCE, "state"])
        down = GaugeMetricFamily("kvpush_resource_down", "1 if it has served, and now cannot.", labels=RESOURCE)
        engines = GaugeMetricFamily(
            "kvpush_resource_engines", "Engines that are desired, and ready.", labels=[*RESOURCE, "role", "state"]
        )
        restarts = CounterMetricFamily("kvpush_resource_restarts", "Crashes, evictions and repairs.", labels=RESOURCE)
        due = GaugeMetricFamily(
            "kvpush_resource_restarts_due", "Engines that await a repair.", labels=[*RESOURCE, "reason"]
        )
        notices = GaugeMetricFamily(
            "kvpush_resource_notice", "1 for each kind in the status.", labels=[*RESOURCE, "reason"]
        )
        for key in self._cache.resources():
            status = (self._cache.resource(key) or {}).get("status", {})
            is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", ()))
            down.add_metric(key, status.get("hasServed", False) and not is_ready)
            for condition in status.get("conditions", ()):
                conditions.add_metric(
                    [*key, condition["type"], condition["reason"]], STATUS_VALUES[condition["status"]]
                )
            for state in ("active", PairState.SLOW, PairState.FAILING):
                pairs.add_metric([*key, state], status.get("pairing", {}).get(state, 0))
            for role, state in itertools.product(Role, ("desired", "ready")):
                engines.add_metric([*key, role, state], status.get(role, {}).get(state, 0))
            restarts.add_metric(key, status.get("restarts", {}).get("count", 0))
            for reason in {each["reason"] for each in status.get("notices", ())}:
                notices.add_metric([*key, reason], 1)
            noted = [pod.annotation(labels.RESTART_DUE_ANNOTATION) for pod in self._cache.pods(key)]
            for reason in CAUSES:
                due.add_metric([*key, reason], noted.count(reason))
        return conditions, pairs, down, engines, restarts, due, notices


@asynccontextmanager
async def serving(port: int, metrics: Collector, stalled: Callable[[], str | None]) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)

    async def health(request: web.Request) -> web.Response:
        problem = stalled()
        return web.json_response({"problem": problem}, status=503 if problem else 200)

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/metrics", make_aiohttp_handler(registry))])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
