"""Wires the operator together, and runs it until SIGTERM or until any part of it ends.

Every replica watches. Only the one that holds the Lease reconciles and plans; one that loses it waits its turn again.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import NoReturn

import aiohttp

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, KubeError, connect
from kvpush_common.open_files import allow_most_open_files
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.runtime import monitoring, watches
from kvpush_operator.runtime.applier import Applier
from kvpush_operator.runtime.cache import WATCHED_KINDS, Cache, Key, Listed
from kvpush_operator.runtime.events import follow_warnings
from kvpush_operator.runtime.exit_notifier import ExitNotifier
from kvpush_operator.runtime.identities import Identities
from kvpush_operator.runtime.lease import Lease
from kvpush_operator.runtime.load_loop import LoadLoop
from kvpush_operator.runtime.pairing_loop import PairingLoop
from kvpush_operator.runtime.placing_loop import PlacingLoop
from kvpush_operator.runtime.pod_client import pod_session
from kvpush_operator.runtime.reach_loop import ReachLoop
from kvpush_operator.runtime.reconcile import Reconciler
from kvpush_operator.runtime.scales import Scales, has_role_crd
from kvpush_operator.runtime.work_queue import WorkQueue
from kvpush_operator.views.pods import Pod

log = logging.getLogger(__name__)

WORKERS = 8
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


class Operator:
    def __init__(self, settings: Settings, kube: Kube, session: aiohttp.ClientSession) -> None:
        self._settings, self._kube, self._session = settings, kube, session
        self._cache, self._queue = Cache(), WorkQueue()
        home = settings.own_namespace or kube.namespace
        self._installation = Installation(settings.image, home, settings.pull_secrets)
        self._lease = Lease(kube, home, settings.lease_name, settings.identity)
        self._exit_notifier = ExitNotifier(self._cache, session)
        self._scopes: Sequence[str | None] = settings.namespaces or (None,)
        self._watched = list(WATCHED_KINDS)

    async def run(self) -> None:
        settings = self._settings
        await self._kube.list(kinds.INFERENCE, self._scopes[0])  # a missing CRD or right ends it here, with the cause
        if not await has_role_crd(self._kube, self._scopes[0]):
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
            ]
            # Made before kopf starts, which cancels every task that is younger than itself as it stops.
            tasks = [asyncio.create_task(loop) for loop in loops]
            stop = asyncio.Event()
            for task in tasks:
                task.add_done_callback(lambda _: stop.set())
            try:
                await watches.watch(self._kube, self._cache, self._watched, self._on_change, settings.namespaces, stop)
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
        applier = Applier(kube, self._cache)
        identities = Identities(self._session, self._queue.add)
        reach = ReachLoop(kube, self._cache, self._session, self._exit_notifier, self._queue.add)
        scales = Scales(kube, self._cache, applier) if kinds.INFERENCE_ROLE in self._watched else None
        reconciler = Reconciler(
            kube, self._cache, applier, self._installation, identities, reach, self._queue.add_after, scales
        )
        async with asyncio.TaskGroup() as group:
            for _ in range(WORKERS):
                group.create_task(self._queue.work(reconciler.reconcile))
            group.create_task(reach.run())
            group.create_task(PlacingLoop(kube, self._cache).run())
            group.create_task(LoadLoop(kube, self._cache, self._session, reach, self._queue.add).run())
            await PairingLoop(kube, self._cache, applier, self._session, reach).run()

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
                log.warning("resync failed", extra={"error": repr(error)})
                await asyncio.sleep(RETRY_SECONDS)
        for key in self._cache.resources():
            self._queue.add(key)

    async def _list_if_there(self, kind: kinds.Kind, scope: str | None) -> None:
        try:
            await self._list(kind, scope)
        except KubeError as error:
            if (kind, error.status) != (kinds.INFERENCE_ROLE, 404):  # that CRD may be deleted at any time
                raise

    async def _list(self, kind: kinds.Kind, scope: str | None) -> None:
        """Takes a page at a time. All the pods of a large cluster at once would double the operator's memory."""
        earlier_version, version = self._cache.listed_at(kind, scope), 0
        present: set[Listed] = set()
        restored: list[Manifest] = []  # swapped in all at once, so that no reconcile sees half of them
        async for page in self._kube.pages(kind, scope, **watches.selectors(kind)):
            if (version := int(page.version)) < earlier_version:
                restored += page.items
            else:
                present |= self._cache.put_page(kind, page.items)
        if version < earlier_version:
            log.warning("resource versions have gone backwards, so the cache starts afresh", extra={"kind": kind.name})
            self._cache.forget(kind, scope)
            present = self._cache.put_page(kind, restored)
        self._cache.end_list(kind, scope, present, version)
