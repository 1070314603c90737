"""Asks each resource's routers what they can reach, and acts on the pods of unreachable nodes.

This is apart from the reconcile, so that a lost engine is replaced even while an edit is invalid or refused.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import aiohttp
import msgspec

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_common.router_contract import ACCOUNT_ROUTE, Account
from kvpush_operator.api.resource import read_recovery
from kvpush_operator.planning.reach import Reach, ReachTracker, contacts_by_pod
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event
from kvpush_operator.runtime.exit_notifier import ExitNotifier
from kvpush_operator.runtime.nodes import Nodes
from kvpush_operator.runtime.pod_client import read_json, read_page
from kvpush_operator.runtime.resource_loops import ResourceLoops
from kvpush_operator.views.pods import Pod, Toleration

PERIOD_SECONDS = 2
READS_PER_SECOND = 100
MOST_BYTES = 2**18
EVICTING_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


@dataclass
class _State:
    tracker: ReachTracker = field(default_factory=ReachTracker)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    ready_pods: frozenset[str] = frozenset()  # as they were when the last round began


class ReachLoop:
    def __init__(
        self,
        kube: Kube,
        cache: Cache,
        session: aiohttp.ClientSession,
        exit_notifier: ExitNotifier,
        reconcile: Callable[[Key], None],
    ) -> None:
        self._kube, self._cache, self._session, self._nodes = kube, cache, session, Nodes(kube)
        self._exit_notifier, self._reconcile = exit_notifier, reconcile
        self._states: defaultdict[Key, _State] = defaultdict(_State)

    async def run(self) -> NoReturn:
        loops = ResourceLoops(self._cache, "watching for lost nodes", PERIOD_SECONDS, READS_PER_SECOND)
        await loops.run(lambda key: partial(self._round, key))

    def last(self, key: Key) -> Reach:
        return self._states[key].tracker.reach if key in self._states else Reach()

    async def current(self, key: Key, resource: Manifest) -> Reach:
        """Asks the routers again if a pod's readiness has changed, so that nothing acts on Kubernetes' word alone."""
        if self._states[key].ready_pods != _ready_uids(self._cache.pods(key)):
            await self._look(key, resource)
        return self.last(key)

    def forget(self, key: Key) -> None:
        self._states.pop(key, None)

    async def _round(self, key: Key, resource: Manifest) -> int:
        reach, pods = await self._look(key, resource), self._cache.pods(key)
        for pod in pods:
            if pod.uid in reach.lost:
                await self._replace(resource, pod)
            elif reach.is_cut_off(pod) and not pod.is_terminating:
                await self._keep_from_eviction(pod)
        return sum(pod.is_router for pod in pods)

    async def _look(self, key: Key, resource: Manifest) -> Reach:
        state = self._states[key]
        async with state.lock:
            pods, tracker = self._cache.pods(key), state.tracker
            routers = [pod for pod in pods if pod.is_router and pod.url and not pod.is_terminating]
            said = await asyncio.gather(*map(self._account_of, routers))
            accounts = {pod.uid: account for pod, account in zip(routers, said, strict=True) if account}
            for pod in pods:
                if pod.uid in state.ready_pods and not pod.is_ready:  # its node may just have been marked
                    self._nodes.expire(pod.spec.node_name)
            nodes = await self._nodes.read(tracker.nodes_in_doubt(pods))
            unreachable = {name for name, node in nodes.items() if node is None or node.is_unreachable}
            answered = await self._try_directly([p for p in pods if p.spec.node_name in unreachable], accounts)
            before, lost_seconds = tracker.reach, read_recovery(resource).lost_node_seconds
            are_quiet = await self._nodes.are_all_quiet([p.spec.node_name or "" for p in routers if p.uid in accounts])
            reach = tracker.update(pods, accounts, unreachable, answered, lost_seconds, time.monotonic(), are_quiet)
            state.ready_pods = _ready_uids(pods)
        for pod in tracker.cut_off_pods:
            if not pod.is_router and (node := nodes.get(pod.spec.node_name or "")) and node.is_out_of_service:
                self._exit_notifier.on_node_switched_off(key, pod)
        if reach != before:
            self._reconcile(key)
        return reach

    async def _account_of(self, router: Pod) -> Account | None:
        return await read_json(self._session, f"{router.url}{ACCOUNT_ROUTE}", Account)

    async def _try_directly(self, cut_off: list[Pod], accounts: dict[str, Account]) -> set[str]:
        """Where no router can speak for a pod, the operator's own try stands in. Returns the uids that answer."""
        contacts = contacts_by_pod(cut_off, accounts)
        unknown = [pod for pod in cut_off if not pod.is_terminating and not contacts[pod.uid]]
        answers = await asyncio.gather(*map(self._answers, unknown))
        return {pod.uid for pod, has_answered in zip(unknown, answers, strict=True) if has_answered}

    async def _answers(self, pod: Pod) -> bool:
        return pod.url is not None and await read_page(self._session, f"{pod.url}/health", MOST_BYTES) is not None

    async def _replace(self, resource: Manifest, pod: Pod) -> None:
        """A StatefulSet waits for a pod to be gone, so that is forced. A Deployment replaces one that is terminating.

        An engine that comes back is in no EndpointSlice, so no router uses it, and its kubelet then stops it.
        """
        if pod.is_terminating and (pod.is_router or pod.metadata.deletion_grace_period_seconds == 0):
            return  # it is done. Only someone else's finalizer can still hold an engine's pod
        await self._kube.delete(kinds.POD, pod.metadata.namespace, pod.name, pod.uid, force=not pod.is_router)
        message = (
            f"Removed pod {pod.name}, because its node {pod.spec.node_name} is unreachable and it does not answer."
        )
        await post_event(self._kube, resource, "LostPodRemoved", message, is_warning=True)

    async def _keep_from_eviction(self, pod: Pod) -> None:
        """Stops Kubernetes from evicting the pod five minutes after its node became unreachable, even if it serves."""

        def without_limit(each: Toleration) -> Toleration:
            return msgspec.structs.replace(each, toleration_seconds=None) if each.key in EVICTING_TAINTS else each

        if (tolerations := tuple(map(without_limit, pod.spec.tolerations))) != pod.spec.tolerations:
            patch = {"metadata": {"uid": pod.uid}, "spec": {"tolerations": msgspec.to_builtins(tolerations)}}
            self._cache.put(kinds.POD, await self._kube.merge_patch(kinds.POD, pod.metadata.namespace, pod.name, patch))


def _ready_uids(pods: list[Pod]) -> frozenset[str]:
    return frozenset(pod.uid for pod in pods if pod.is_ready)
