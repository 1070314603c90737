"""Reads each resource's load from its routers and engines, runs its autoscaler, and writes what that decides.

It writes only two fields of the status. The reconcile then acts on them, so a count is stored before it takes effect.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

import aiohttp

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_common.router_contract import ACCOUNT_ROUTE, Account, Demand
from kvpush_connector.contract import IDENTITY_ROUTE, Identity, Role
from kvpush_connector.load_report import LOAD_QUERY
from kvpush_operator.api.base import Part
from kvpush_operator.api.resource import InvalidResource, read_inference, read_status
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import AutoscalingStatus
from kvpush_operator.autoscaling.autoscaler import LIMITED, PERIOD_SECONDS, Autoscaler, Engines
from kvpush_operator.autoscaling.moved_work import MovedWork
from kvpush_operator.autoscaling.samples import Readings
from kvpush_operator.autoscaling.start_time import USUAL_START_SECONDS, start_seconds
from kvpush_operator.engines import Endpoint
from kvpush_operator.planning.counts import awake_counts
from kvpush_operator.planning.observed import Observed
from kvpush_operator.revisions import revision
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event
from kvpush_operator.runtime.pod_client import read_json
from kvpush_operator.runtime.reach_loop import ReachLoop
from kvpush_operator.runtime.resource_loops import ResourceLoops
from kvpush_operator.views.pods import Pod

READS_PER_SECOND = 128


@dataclass
class LoadLoop:
    kube: Kube
    cache: Cache
    session: aiohttp.ClientSession
    reach: ReachLoop
    reconcile: Callable[[Key], None]

    async def run(self) -> NoReturn:
        loops = ResourceLoops(self.cache, "following the load", PERIOD_SECONDS, READS_PER_SECOND)
        await loops.run(lambda key: ResourceLoad(self, key).round)


class ResourceLoad:
    def __init__(self, loop: LoadLoop, key: Key) -> None:
        self._loop, self._key, self._start_seconds = loop, key, float(USUAL_START_SECONDS)
        self._autoscaler, self._moved_work = Autoscaler(time.monotonic()), MovedWork(time.monotonic())
        self._generation = 0
        self._spec: Spec | None = None

    async def round(self, resource: Manifest) -> int:
        if (spec := self._valid_spec(resource)) is None:
            return 0  # the reconcile changes nothing either
        sizes_roles = any(spec.role(role).autoscaling for role in Role)
        is_on = (sizes_roles or spec.autoscaling.idle_seconds_to_zero) and not spec.suspend
        if not is_on:
            self._autoscaler = Autoscaler(time.monotonic())
            await self._write(resource, "autoscaling", _counts_to_keep(resource, spec))
        if not (has_objectives := spec.objectives.explicit()):
            await self._write(resource, "movedWork", None)
        if not (is_on or has_objectives):
            return 0
        observed = replace(
            self._loop.cache.observe(self._key, resource["metadata"]["uid"]),
            reach=self._loop.reach.last(self._key),
            autoscaling=read_status(resource).autoscaling or AutoscalingStatus(),
        )
        readings = await self._read(observed, asks_engines=sizes_roles)
        if is_on:
            await self._autoscale(resource, spec, observed, readings)
        if has_objectives and (moved := self._moved_work.update(readings.routers, time.monotonic())):
            await self._write(resource, "movedWork", moved)
        return len(readings.routers) + sizes_roles * sum(map(len, readings.endpoints.values()))

    def _valid_spec(self, resource: Manifest) -> Spec | None:
        if self._generation != resource["metadata"]["generation"]:
            self._generation, self._spec = resource["metadata"]["generation"], None
            with contextlib.suppress(InvalidResource):
                self._spec = read_inference(resource, is_stored=True).spec
        return self._spec

    async def _read(self, observed: Observed, asks_engines: bool) -> Readings:
        async def demand(router: Pod) -> Demand | None:
            account = await read_json(self._loop.session, f"{router.url}{ACCOUNT_ROUTE}", Account)
            return account.demand if account else None

        async def identity(endpoint: Endpoint) -> Identity | None:
            url = f"{endpoint.url}{IDENTITY_ROUTE}?{LOAD_QUERY}"
            return await read_json(self._loop.session, url, Identity) if asks_engines and endpoint.url else None

        routers = [pod for pod in observed.pods if pod.is_router and (pod.is_ready or observed.reach.is_serving(pod))]
        endpoints = [endpoint for engine in observed.serving_engines for endpoint in engine.endpoints]
        demands, identities = await asyncio.gather(
            asyncio.gather(*map(demand, routers)), asyncio.gather(*map(identity, endpoints))
        )
        answers = list(zip(endpoints, identities, strict=True))
        return Readings(
            {router.uid: each for router, each in zip(routers, demands, strict=True)},
            {role: [each for endpoint, each in answers if endpoint.role is role] for role in Role},
        )

    async def _autoscale(self, resource: Manifest, spec: Spec, observed: Observed, readings: Readings) -> None:
        self._start_seconds = start_seconds(observed.pods) or self._start_seconds
        held = {role: sum(each.gpus for each in observed.engines if each.role is role) for role in Role}
        is_rolling = any(each.revision != revision(spec, each.role) for each in observed.engines)
        engines = Engines(awake_counts(spec, observed), held, self._start_seconds, is_rolling)
        decision = self._autoscaler.decide(spec, observed.autoscaling, engines, readings, time.monotonic())
        await self._write(resource, "autoscaling", decision.status)
        for reason, message in decision.events:
            await post_event(self._loop.kube, resource, reason, message, is_warning=reason == LIMITED)

    async def _write(self, resource: Manifest, field: str, value: Part | None) -> None:
        if resource.get("status", {}).get(field) != (value and value.model_dump(mode="json", exclude_none=True)):
            patch = {"metadata": {"uid": resource["metadata"]["uid"]}, "status": {field: value and value.model_dump()}}
            written = await self._loop.kube.merge_patch(kinds.INFERENCE, *self._key, patch, "/status")
            self._loop.reconcile(self._loop.cache.put(kinds.INFERENCE, written))


def _counts_to_keep(resource: Manifest, spec: Spec) -> AutoscalingStatus | None:
    """A suspended resource resumes awake, with the counts that it had."""
    stored = resource.get("status", {}).get("autoscaling", {})
    counts = {role: stored[role] for role in Role if role in stored and spec.role(role).autoscaling}
    return AutoscalingStatus.model_validate(counts) if counts else None
