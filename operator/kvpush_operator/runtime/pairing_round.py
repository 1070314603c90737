"""Scrapes each resource's engines and routers, runs its planner, and publishes what changes.

The same metrics show which engines are due for a repair. It passes those on, and the reconcile evicts them.
"""

import asyncio
import time
from concurrent.futures import Executor

from kvpush_common.kinds import Manifest
from kvpush_common.plan import Plan
from kvpush_connector.contract import Role
from kvpush_operator.act.actor import Actor
from kvpush_operator.act.events import post_event
from kvpush_operator.api.profiles import Backend
from kvpush_operator.api.resource import Inference
from kvpush_operator.engines import Endpoint, endpoints_of
from kvpush_operator.manifests.children import build_plan_config_map
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.observer import Observer
from kvpush_operator.pairing.counters import Counters, Measurements
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner
from kvpush_operator.pairing.publishing import Update
from kvpush_operator.plan.repairs import RepairPlanner


def _planner_from(plan: Plan | None) -> Planner:
    try:
        return Planner(plan)
    except (ArithmeticError, LookupError, ValueError):  # anyone who may edit ConfigMaps can write a plan
        return Planner()


class PairingRound:
    def __init__(self, observer: Observer, actor: Actor, thread: Executor, key: Key) -> None:
        """Parsing and solving run on `thread`, so that they never stall a reconcile."""
        self._observer, self._actor, self._thread, self._key = observer, actor, thread, key
        self._counters, self._repairs = Counters(), RepairPlanner()
        self._planner = _planner_from(observer.cache.plan(key))
        self._config_map: Manifest | None = None
        self._has_begun = False

    async def __call__(self, resource: Manifest) -> int:
        # A pod that is Ready stays in the plan while it is silent, so that a blip does not cost what was measured.
        reachability = self._observer.reachability.last(self._key)
        pods = [pod for pod in self._observer.cache.pods(self._key) if pod.is_ready or reachability.is_serving(pod)]
        self._has_begun = self._has_begun or bool(pods)
        # An invalid edit leaves the engines running, and they need a plan.
        if not self._has_begun or (inference := self._observer.specs.check(self._key, resource).last_valid) is None:
            return 0
        scrape = await self._observer.poller.scrape(self._key, pods)
        observed = self._observer.last_seen(self._key, resource)
        due = self._repairs.due(inference.spec, observed, scrape.gauges, self._planner.plan, time.monotonic())
        self._observer.learn_due_restarts(self._key, due)
        await self._publish(resource, inference, endpoints_of(pods), scrape.pages)
        return len(scrape.pages)

    async def _publish(
        self, resource: Manifest, inference: Inference, endpoints: list[Endpoint], pages: dict[str, str | None]
    ) -> None:
        loop = asyncio.get_running_loop()
        try:
            update = await loop.run_in_executor(self._thread, self._plan, inference, endpoints, pages)
        except (ArithmeticError, LookupError, ValueError):
            self._planner = Planner()  # it may have begun from a plan that was edited by hand
            raise
        if update or (self._config_map is None and self._planner.plan.version):
            self._config_map = build_plan_config_map(inference, self._planner.plan)
        if self._config_map and self._observer.cache.resource(self._key):
            await self._actor.applier.apply(self._key, self._config_map)  # each time, to repair it; mostly a no-op
        if update and update.why:
            reason = "PairingChanged" if update.why.startswith("Plan ") else update.plan.health.reason
            await post_event(self._actor.kube, resource, reason, update.why, update.is_worse)
        if update and update.alarm:
            await post_event(self._actor.kube, resource, update.alarm.reason, update.alarm.message, is_warning=True)

    def _plan(self, inference: Inference, endpoints: list[Endpoint], pages: dict[str, str | None]) -> Update | None:
        measured, spec = Measurements(), inference.spec
        self._counters.keep(pages)
        for source, page in pages.items():
            if page is not None:
                self._counters.read(source, page, measured)
        avoids_efa = any(each.name == "FI_PROVIDER" and each.value not in (None, "efa") for each in spec.engine.env)
        gigabits = min(spec.profile_of(role).gigabits for role in Role)
        fabric = Fabric(gigabits * 1e9 / 8 / 10, spec.backend is Backend.LIBFABRIC, avoids_efa)
        return self._planner.update(endpoints, measured, spec.pairing.policy, fabric, time.monotonic())
