"""Scrapes each resource's engines and routers, runs its planner, and publishes what changes."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import aiohttp

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_connector.contract import METRICS_ROUTE
from kvpush_operator.api.profiles import Backend
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.engines import Endpoint, ready_endpoints
from kvpush_operator.manifests.children import build_plan_config_map
from kvpush_operator.pairing.counters import Counters, Measurements
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner
from kvpush_operator.pairing.publishing import Update
from kvpush_operator.runtime.applier import Applier, NameTaken
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event
from kvpush_operator.views.pods import Pod

log = logging.getLogger(__name__)

PERIOD_SECONDS = 1
SCRAPES_PER_SECOND = 128  # for each resource, so a large one is scraped less often
SCRAPE_TIMEOUT = aiohttp.ClientTimeout(sock_connect=1, sock_read=1)


class PairingLoop:
    def __init__(self, kube: Kube, cache: Cache, applier: Applier, session: aiohttp.ClientSession) -> None:
        self.kube, self.cache, self.applier, self.session = kube, cache, applier, session
        self.thread = ThreadPoolExecutor(1, "pairing")  # parsing and solving must never stall a reconcile

    async def run(self) -> NoReturn:
        """Keeps one task for each resource that has, or had, a ready engine."""
        tasks: dict[Key, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                tasks = {key: task for key, task in tasks.items() if not task.done()}
                for key in self.cache.resources():
                    if key not in tasks and any(pod.is_ready for pod in self.cache.pods(key)):
                        tasks[key] = group.create_task(ResourcePairing(self, key).run())
                await asyncio.sleep(PERIOD_SECONDS)


class ResourcePairing:
    """The pairing loop of one resource: scrape, plan, publish, once a second."""

    def __init__(self, loop: PairingLoop, key: Key) -> None:
        self._loop, self._key, self._counters = loop, key, Counters()
        self._planner = Planner(loop.cache.plan(key))
        self._inference: Inference | None = None
        self._generation = 0
        self._config_map: Manifest | None = None

    async def run(self) -> None:
        uid = None
        while (resource := self._loop.cache.resource(self._key)) and uid in (None, resource["metadata"]["uid"]):
            uid = resource["metadata"]["uid"]
            pods = [pod for pod in self._loop.cache.pods(self._key) if pod.is_ready]
            pause = asyncio.create_task(asyncio.sleep(max(PERIOD_SECONDS, len(pods) / SCRAPES_PER_SECOND)))
            try:
                await self._update(resource, pods)
            except Exception as error:  # one resource's trouble must not stop the others' pairing
                is_bug = not isinstance(error, (NameTaken, *TRANSIENT_ERRORS))
                context = {"resource": "/".join(self._key), "error": repr(error)}
                log.warning("the pairing plan was not published", extra=context, exc_info=is_bug)
                await asyncio.sleep(5 * PERIOD_SECONDS)
            await pause

    async def _update(self, resource: Manifest, pods: list[Pod]) -> None:
        if (inference := self._last_valid(resource)) is None:
            return
        endpoints, routers = ready_endpoints(pods), [pod for pod in pods if pod.role == labels.ROUTER_ROLE]
        scrapes = {pod.name: self._scrape(pod.url, "/metrics") for pod in routers}
        scrapes |= {endpoint.name: self._scrape(endpoint.url, METRICS_ROUTE) for endpoint in endpoints}
        pages = dict(zip(scrapes, await asyncio.gather(*scrapes.values()), strict=True))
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

    async def _scrape(self, url: str | None, route: str) -> str | None:
        if url is None:
            return None
        try:
            async with self._loop.session.get(url + route, timeout=SCRAPE_TIMEOUT, raise_for_status=True) as response:
                return await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError):
            return None

    def _plan(self, inference: Inference, endpoints: list[Endpoint], pages: dict[str, str | None]) -> Update | None:
        measured, spec = Measurements(), inference.spec
        self._counters.keep(pages)
        for source, page in pages.items():
            if page is not None:
                self._counters.read(source, page, measured)
        fabric = Fabric(spec.profile.gigabits * 1e9 / 8 / 10, spec.backend is Backend.LIBFABRIC)
        return self._planner.update(endpoints, measured, spec.pairing.policy, fabric, time.monotonic())
