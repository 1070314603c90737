"""Wires the operator together, and runs it until SIGTERM or until any part of it ends.

Every replica watches. Only the one that holds the Lease reconciles and plans; one that loses it waits its turn again.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import aiohttp

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, KubeError, connect, pause_after
from kvpush_common.logs import describe_error
from kvpush_common.open_files import allow_most_open_files
from kvpush_operator.act.actor import Actor
from kvpush_operator.act.applier import Applier
from kvpush_operator.act.exit_notifier import ExitNotifier
from kvpush_operator.act.internal_keys import InternalKeys
from kvpush_operator.autoscaling import autoscaler
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.observe import watches
from kvpush_operator.observe.cache import WATCHED_KINDS, Cache, Key
from kvpush_operator.observe.gang_loop import GangLoop
from kvpush_operator.observe.nodes import Nodes
from kvpush_operator.observe.observer import Observer
from kvpush_operator.observe.pod_client import PodClient, pod_session
from kvpush_operator.observe.poller import Poller
from kvpush_operator.observe.reachability_check import ReachabilityCheck
from kvpush_operator.observe.resource_watch import follow_resources
from kvpush_operator.observe.warnings import follow_warnings
from kvpush_operator.runtime import monitoring
from kvpush_operator.runtime.check_round import CheckRound
from kvpush_operator.runtime.lease import Lease
from kvpush_operator.runtime.load_round import LoadRound
from kvpush_operator.runtime.pairing_round import PairingRound
from kvpush_operator.runtime.reconcile import Reconciler
from kvpush_operator.runtime.rounds import Job, run_rounds
from kvpush_operator.runtime.start_round import follow_starts
from kvpush_operator.runtime.work_queue import WorkQueue
from kvpush_operator.views.pods import Pod

log = logging.getLogger(__name__)

WORKERS = 40
RESYNC_SECONDS = 300
RETRY_SECONDS = 2
STALLED_SECONDS = 300


@dataclass(frozen=True)
class Settings:
    image: str
    pull_secrets: tuple[str, ...]
    namespaces: Sequence[str]  # none means all
    own_namespace: str | None
    lease_name: str
    identity: str
    port: int | None


async def run(settings: Settings) -> None:
    allow_most_open_files()  # it keeps a connection to each pod
    gc.freeze()  # or each full collection walks SciPy and the Kubernetes client, and holds up everything
    gc.set_threshold(20_000)  # one decoded pod would otherwise start a collection
    async with connect() as kube, pod_session() as session:
        await Operator(settings, kube, session).run()


async def _has_role_crd(kube: Kube, namespace: str | None) -> bool:
    """Whoever installs the CRDs and the rights apart from the chart may not have these yet. All else still works."""
    try:
        await anext(kube.pages(kinds.INFERENCE_ROLE, namespace))
    except KubeError as error:
        if error.status not in (403, 404):
            raise
        log.warning("roles have no scale subresource until this is mended, and the operator restarted: %s", error)
        return False
    return True


def _jobs(observer: Observer, actor: Actor) -> list[Job]:
    """Each has its period in seconds, and then the reads of pods that it may make in a second."""
    thread = ThreadPoolExecutor(1, "pairing")
    return [
        Job("watching for lost nodes", 2, 100, lambda key: partial(observer.reachability.check, key)),
        Job("following the load", autoscaler.PERIOD_SECONDS, 128, partial(LoadRound, observer, actor.kube)),
        Job("publishing the pairing plan", 1, 128, partial(PairingRound, observer, actor, thread)),
        Job("checking a new revision", 1, 128, partial(CheckRound, observer)),
        Job("following starts and adapters", 2, 128, lambda key: partial(follow_starts, observer, key)),
    ]


class Operator:
    def __init__(self, settings: Settings, kube: Kube, session: aiohttp.ClientSession) -> None:
        self._settings, self._kube, self._keys = settings, kube, InternalKeys(kube)
        self._pods = PodClient(session, self._keys.find)
        self._cache, self._queue = Cache(), WorkQueue()
        home = settings.own_namespace or kube.namespace
        self._installation = Installation(settings.image, home, settings.pull_secrets)
        self._lease = Lease(kube, home, settings.lease_name, settings.identity, settings.namespaces)
        self._exit_notifier = ExitNotifier(self._cache, self._pods)
        self._scopes: Sequence[str | None] = settings.namespaces or (None,)
        self._watched = list(WATCHED_KINDS)
        self._lease_path = f"{home}/{settings.lease_name}"

    async def run(self) -> None:
        settings = self._settings
        await self._kube.list(kinds.INFERENCE, self._scopes[0])  # a missing CRD or right ends it here, with the cause
        if not await _has_role_crd(self._kube, self._scopes[0]):
            self._watched.remove(kinds.INFERENCE_ROLE)
        log.info("operator started", extra={"image": settings.image, "namespaces": ",".join(settings.namespaces)})
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._lease.release)
            if settings.port:
                metrics = monitoring.OperatorMetrics(self._cache, self._queue, self._lease)
                await stack.enter_async_context(monitoring.serving(settings.port, metrics, self._stalled))
            loops = [
                self._lead_when_elected(),
                self._keep_resyncing(),
                self._exit_notifier.run(),
                *(follow_warnings(self._kube, self._cache, scope, self._queue.add) for scope in self._scopes),
                *(follow_resources(self._kube, self._cache, scope, self._queue.add) for scope in self._scopes),
            ]
            # Made before kopf starts, which cancels every task that is younger than itself as it stops.
            tasks = [asyncio.create_task(loop) for loop in loops]
            stop = asyncio.Event()
            for task in tasks:
                task.add_done_callback(lambda _: stop.set())
            try:
                children = [kind for kind in self._watched if kind is not kinds.INFERENCE]
                await watches.watch(self._kube, self._cache, children, self._on_change, settings.namespaces, stop)
                for task in tasks:
                    if task.done() and not task.cancelled():
                        task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def _on_change(self, key: Key, manifest: Manifest) -> None:
        self._queue.add(key)
        if manifest["kind"] == kinds.POD.name:
            self._exit_notifier.on_pod_event(key, Pod.parse(manifest))

    def _stalled(self) -> str | None:
        """Says which loop has hung, if any. An API server that is down does not count: failing calls are progress."""
        if time.monotonic() - self._lease.tried_at > STALLED_SECONDS:
            return "the election has stalled"
        if self._queue.longest_running_seconds() > STALLED_SECONDS:
            return "a reconcile has stalled"
        return None

    async def _lead_when_elected(self) -> NoReturn:
        while True:
            await self._lease.acquire()
            async with asyncio.TaskGroup() as group:
                term = group.create_task(self._lead())
                await self._lease.hold()
                term.cancel()

    async def _lead(self) -> None:
        await self._resync()  # kopf does not say when its first lists are complete, and a plan needs them all
        kube = self._kube.fenced(self._lease.seconds_left)
        cache, queue = self._cache, self._queue
        poller, nodes = Poller(self._pods, queue.add_after), Nodes(kube)
        reachability = ReachabilityCheck(cache, poller, nodes, self._exit_notifier.on_node_switched_off, queue.add)
        observer = Observer(cache, nodes, poller, reachability, GangLoop(cache, nodes, queue.add), queue.add)
        actor = Actor(kube, cache, Applier(kube, cache), queue.add_after)
        has_scales = kinds.INFERENCE_ROLE in self._watched
        reconciler = Reconciler(observer, actor, self._installation, has_scales, self._keys, self._lease_path)
        async with asyncio.TaskGroup() as group:
            for _ in range(WORKERS):
                group.create_task(queue.work(reconciler.reconcile))
            group.create_task(observer.gang.run())
            await run_rounds(cache, _jobs(observer, actor))

    async def _keep_resyncing(self) -> NoReturn:
        """Runs on a standby too, since a list is what lets the cache drop its tombstones."""
        while True:
            await asyncio.sleep(RESYNC_SECONDS)
            await self._resync()

    async def _resync(self) -> None:
        """Lists everything, so that nothing stays wrong for long whatever a watch has missed."""
        while True:
            try:
                for scope in self._scopes:
                    for kind in self._watched:
                        await self._list_if_there(kind, scope)
                break
            except TRANSIENT_ERRORS as error:
                log.warning("resync failed", extra={"error": describe_error(error)})
                await asyncio.sleep(pause_after(error, RETRY_SECONDS))
        for key in self._cache.resources():
            self._queue.add(key)

    async def _list_if_there(self, kind: kinds.Kind, scope: str | None) -> None:
        try:
            await watches.list_into_cache(self._kube, self._cache, kind, scope)
        except KubeError as error:
            if (kind, error.status) != (kinds.INFERENCE_ROLE, 404):  # that CRD may be deleted at any time
                raise
