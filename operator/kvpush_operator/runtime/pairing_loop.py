"""Scrapes each resource's engines and routers, runs its planner, and publishes what changes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import aiohttp

from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_connector.contract import METRICS_ROUTE, Role
from kvpush_operator.api.profiles import Backend
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.engines import Endpoint, endpoints_of, engines_of
from kvpush_operator.manifests.children import build_plan_config_map
from kvpush_operator.pairing.counters import Counters, Measurements
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner
from kvpush_operator.pairing.publishing import Update
from kvpush_operator.runtime.applier import Applier
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event
from kvpush_operator.runtime.pod_client import Allowance, read_page
from kvpush_operator.runtime.quarantines import Quarantines
from kvpush_operator.runtime.reach_loop import ReachLoop
from kvpush_operator.runtime.resource_loops import ResourceLoops

PERIOD_SECONDS = 1
SCRAPES_PER_SECOND = 128
MOST_BYTES = 8 * 2**20  # of one page
MOST_BYTES_IN_A_ROUND = 64 * 2**20


class PairingLoop:
    def __init__(
        self, kube: Kube, cache: Cache, applier: Applier, session: aiohttp.ClientSession, reach: ReachLoop
    ) -> None:
        self.kube, self.cache, self.applier, self.session, self.reach = kube, cache, applier, session, reach
        self.thread = ThreadPoolExecutor(1, "pairing")  # parsing and solving must never stall a reconcile

    async def run(self) -> NoReturn:
        loops = ResourceLoops(self.cache, "publishing the pairing plan", PERIOD_SECONDS, SCRAPES_PER_SECOND)
        await loops.run(lambda key: ResourcePairing(self, key).round)


class ResourcePairing:
    """The pairing loop of one resource: scrape, plan, publish, once a second."""

    def __init__(self, loop: PairingLoop, key: Key) -> None:
        self._loop, self._key, self._counters = loop, key, Counters()
        self._planner, self._quarantines = Planner(loop.cache.plan(key)), Quarantines(loop.kube)
        self._inference: Inference | None = None
        self._generation = 0
        self._config_map: Manifest | None = None
        self._has_begun = False

    async def round(self, resource: Manifest) -> int:
        # A pod that is Ready stays in the plan while it is silent, so that a blip does not cost what was measured.
        reach = self._loop.reach.last(self._key)
        pods = [pod for pod in self._loop.cache.pods(self._key) if pod.is_ready or reach.is_serving(pod)]
        self._has_begun = self._has_begun or bool(pods)
        if not self._has_begun or (inference := self._last_valid(resource)) is None:
            return 0
        endpoints = endpoints_of(pods)
        urls = {pod.name: pod.url and f"{pod.url}/metrics" for pod in pods if pod.is_router}
        urls |= {endpoint.name: endpoint.url and f"{endpoint.url}{METRICS_ROUTE}" for endpoint in endpoints}
        pages = await self._scrape(urls)
        await self._publish(resource, inference, endpoints, pages)
        serving = [engine for engine in engines_of(filter(reach.is_serving, pods)) if engine.is_whole]
        await self._quarantines.check(resource, inference.spec, serving, pages)
        return len(urls)

    async def _publish(
        self, resource: Manifest, inference: Inference, endpoints: list[Endpoint], pages: dict[str, str | None]
    ) -> None:
        update = await asyncio.get_running_loop().run_in_executor(
            self._loop.thread, self._plan, inference, endpoints, pages
        )
        if update or (self._config_map is None and self._planner.plan.version):
            self._config_map = build_plan_config_map(inference, self._planner.plan)
        if self._config_map and self._loop.cache.resource(self._key):
            await self._loop.applier.apply(self._key, self._config_map)  # each time, to repair it; mostly a no-op
        if update and update.why:
            reason = "PairingChanged" if update.why.startswith("Plan ") else update.plan.health.reason
            await post_event(self._loop.kube, resource, reason, update.why, update.is_worse)
        if update and update.alarm:
            await post_event(self._loop.kube, resource, update.alarm.reason, update.alarm.message, is_warning=True)

    def _last_valid(self, resource: Manifest) -> Inference | None:
        """Returns the last spec that was valid. An invalid edit leaves the engines running, and they need a plan."""
        if self._generation != resource["metadata"]["generation"]:
            self._generation = resource["metadata"]["generation"]
            try:
                self._inference = read_inference(resource, is_stored=True)
            except InvalidResource:
                return self._inference
        return self._inference

    async def _scrape(self, urls: dict[str, str | None]) -> dict[str, str | None]:
        """Reads the pages at once, and gives up on the rest when they have filled the round's allowance."""
        allowance = Allowance(MOST_BYTES_IN_A_ROUND)

        async def scrape(url: str | None) -> str | None:
            page = await read_page(self._loop.session, url, MOST_BYTES, allowance) if url else None
            return None if page is None else page.decode(errors="replace")

        return dict(zip(urls, await asyncio.gather(*map(scrape, urls.values())), strict=True))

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
