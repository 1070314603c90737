"""Reads each resource's load from its routers and engines, runs its autoscaler, and writes what that decides.

It writes only that, and what was measured, to the status. The reconcile then acts on it, so a count is stored before
it takes effect.
"""

import asyncio
import time

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_connector.contract import Role
from kvpush_operator.act.events import post_event
from kvpush_operator.api.base import Part
from kvpush_operator.api.resource import read_status
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import AutoscalingStatus, MeasuredStatus
from kvpush_operator.autoscaling.autoscaler import LIMITED, Autoscaler, Engines
from kvpush_operator.autoscaling.measured import LastMinute, engine_status
from kvpush_operator.autoscaling.samples import Readings
from kvpush_operator.autoscaling.start_time import USUAL_START_SECONDS, longest_load_seconds, start_seconds
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.clock import timestamp
from kvpush_operator.observe.observer import Observer
from kvpush_operator.plan.counts import awake_counts
from kvpush_operator.plan.forced_roll import with_forced_roll
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.trial import Trial
from kvpush_operator.revisions import is_outdated


class LoadRound:
    def __init__(self, observer: Observer, kube: Kube, key: Key) -> None:
        self._observer, self._kube, self._key = observer, kube, key
        self._autoscaler, self._last_minute = Autoscaler(time.monotonic()), LastMinute(time.monotonic())
        self._start_seconds = float(USUAL_START_SECONDS)

    async def __call__(self, resource: Manifest) -> int:
        if (inference := self._observer.specs.check(self._key, resource).valid) is None:
            return 0  # the reconcile changes nothing either
        spec = inference.spec
        sizes_roles = any(spec.role(role).autoscaling for role in Role)
        is_on = (sizes_roles or spec.autoscaling.idle_seconds_to_zero) and not spec.suspend
        if not is_on:
            self._autoscaler = Autoscaler(time.monotonic())
            await self._write(resource, "autoscaling", _counts_to_keep(resource, spec))
        if not spec.objectives.explicit():
            await self._write(resource, "movedWork", None)
        observed = self._observer.last_seen(self._key, resource)
        reads = 0
        if self._observer.cache.has_benchmark(self._key):
            # Its load is no demand, and no router sees it. So the counts are held, and nothing of it is remembered.
            self._autoscaler = Autoscaler(time.monotonic())
        elif is_on:
            readings = await self._read(observed, asks_engines=sizes_roles)
            await self._autoscale(resource, Trial(with_forced_roll(spec, observed), observed), readings)
            reads = len(readings.routers) + sizes_roles * sum(map(len, readings.endpoints.values()))
        await self._measure(resource, spec, observed)
        return reads

    async def _measure(self, resource: Manifest, spec: Spec, observed: Observed) -> None:
        """Renews the figures once a minute, and the engines' also when other engines serve."""
        demands = {uid: report.demand for uid, report in self._observer.reachability.last_reports(self._key).items()}
        minute, before = self._last_minute.update(demands, time.monotonic()), read_status(resource).measured
        serving = sorted(observed.serving_engines, key=lambda each: (each.role is Role.DECODE, each.name))
        if not minute and [each.name for each in serving] == [
            each.name for each in (before or MeasuredStatus()).engines
        ]:
            return
        loads = await self._observer.poller.loads(self._key, (each for engine in serving for each in engine.endpoints))
        engines = [engine_status(it.name, [loads.get(each.name) for each in it.endpoints]) for it in serving]
        measured = minute[0] if minute else before or MeasuredStatus()
        await self._write(resource, "measured", measured.model_copy(update={"engines": engines}))
        if minute and spec.objectives.explicit():
            await self._write(resource, "movedWork", minute[1])

    async def _read(self, observed: Observed, asks_engines: bool) -> Readings:
        """Asks the routers afresh, since their counters must cover the same seconds as the engines'."""
        routers = [
            pod for pod in observed.pods if pod.is_router and (pod.is_ready or observed.reachability.is_serving(pod))
        ]
        endpoints = [endpoint for engine in observed.serving_engines for endpoint in engine.endpoints]
        poller = self._observer.poller
        reports, loads = await asyncio.gather(
            poller.router_reports(self._key, routers), poller.loads(self._key, endpoints if asks_engines else ())
        )
        return Readings(
            {pod.uid: reports[pod.uid].demand if pod.uid in reports else None for pod in routers},
            {role: [loads.get(each.name) for each in endpoints if each.role is role] for role in Role},
        )

    async def _autoscale(self, resource: Manifest, trial: Trial, readings: Readings) -> None:
        spec, observed = trial.spec, trial.observed
        self._start_seconds = start_seconds(observed.pods) or self._start_seconds
        held = {role: sum(each.gpus for each in observed.engines if each.role is role) for role in Role}
        is_rolling = any(is_outdated(spec, each) for each in observed.engines) and not trial.outlasts_sleep
        starts_in = max(self._start_seconds, longest_load_seconds(observed.pods, timestamp()))
        engines = Engines(awake_counts(spec, observed), held, starts_in, is_rolling)
        decision = self._autoscaler.decide(spec, observed.autoscaling, engines, readings, time.monotonic())
        await self._write(resource, "autoscaling", decision.status)
        for reason, message in decision.events:
            await post_event(self._kube, resource, reason, message, is_warning=reason == LIMITED)

    async def _write(self, resource: Manifest, field: str, value: Part | None) -> None:
        if resource.get("status", {}).get(field) != (value and value.model_dump(mode="json", exclude_none=True)):
            patch = {"metadata": {"uid": resource["metadata"]["uid"]}, "status": {field: value and value.model_dump()}}
            written = await self._kube.merge_patch(kinds.INFERENCE, *self._key, patch, "/status")
            self._observer.reconcile(self._observer.cache.put(kinds.INFERENCE, written))


def _counts_to_keep(resource: Manifest, spec: Spec) -> AutoscalingStatus | None:
    """A suspended resource resumes awake, with the counts that it had."""
    stored = resource.get("status", {}).get("autoscaling", {})
    counts = {role: stored[role] for role in Role if role in stored and spec.role(role).autoscaling}
    return AutoscalingStatus.model_validate(counts) if counts else None
