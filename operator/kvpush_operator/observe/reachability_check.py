"""Feeds `plan.reachability` with routers' reports and nodes, and asks for a reconcile when its answer changes."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpush_common.kinds import Manifest
from kvpush_common.router_contract import RouterReport
from kvpush_operator.api.resource import read_recovery
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.nodes import Nodes
from kvpush_operator.observe.poller import Poller
from kvpush_operator.plan.reachability import Reachability, ReachabilityTracker, contacts_by_pod
from kvpush_operator.views.nodes import Node
from kvpush_operator.views.pods import Pod


@dataclass
class _State:
    tracker: ReachabilityTracker = field(default_factory=ReachabilityTracker)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    ready_pods: frozenset[str] = frozenset()  # as they were when the last check began
    reports: dict[str, RouterReport] = field(default_factory=dict)  # the last check's, by pod uid
    # The nodes in doubt, as they were before any deletion. A copy from before the doubt began would prove nothing.
    last_seen: dict[str, Node] = field(default_factory=dict)


@dataclass
class ReachabilityCheck:
    cache: Cache
    poller: Poller
    nodes: Nodes
    on_switched_off: Callable[[Key, Pod], None]
    reconcile: Callable[[Key], None]
    _states: defaultdict[Key, _State] = field(default_factory=lambda: defaultdict(_State))

    def last(self, key: Key) -> Reachability:
        return self._states[key].tracker.reachability if key in self._states else Reachability()

    def last_reports(self, key: Key) -> dict[str, RouterReport]:
        return self._states[key].reports if key in self._states else {}

    async def refresh(self, key: Key, resource: Manifest) -> None:
        """Asks the routers again if a pod's readiness has changed, so that nothing acts on Kubernetes' word alone."""
        if self._states[key].ready_pods != _ready_uids(self.cache.pods(key)):
            await self.check(key, resource)

    def forget(self, key: Key) -> None:
        self._states.pop(key, None)

    async def check(self, key: Key, resource: Manifest) -> int:
        """Returns how many routers it has asked."""
        state = self._states[key]
        async with state.lock:
            pods, tracker = self.cache.pods(key), state.tracker
            routers = [pod for pod in pods if pod.is_router and not pod.is_terminating]
            reports = await self.poller.router_reports(key, routers)
            for pod in pods:
                if pod.uid in state.ready_pods and not pod.is_ready:  # its node may just have been marked
                    self.nodes.expire(pod.spec.node_name)
            nodes = await self.nodes.read(tracker.nodes_in_doubt(pods))
            state.last_seen = {name: it for name, node in nodes.items() if (it := node or state.last_seen.get(name))}
            unreachable = {name for name, node in nodes.items() if node is None or node.is_unreachable}
            answered = await self._try_directly(key, [p for p in pods if p.spec.node_name in unreachable], reports)
            before, lost_seconds = tracker.reachability, read_recovery(resource).lost_node_seconds
            are_quiet = await self.nodes.are_all_quiet([p.spec.node_name or "" for p in routers if p.uid in reports])
            reachability = tracker.update(
                pods, reports, unreachable, answered, lost_seconds, time.monotonic(), are_quiet
            )
            state.ready_pods, state.reports = _ready_uids(pods), reports
        if reachability != before:  # before any further read, whose failure would lose this news
            self.reconcile(key)
        for pod in tracker.cut_off_pods:
            if not pod.is_router and (name := pod.spec.node_name) and await self._is_switched_off(state, name, nodes):
                self.on_switched_off(key, pod)
        return len(routers)

    async def _is_switched_off(self, state: _State, name: str, nodes: dict[str, Node | None]) -> bool:
        """A Node's deletion alone is no proof, because anyone may delete one whose machine still runs."""
        if node := nodes.get(name):
            return node.is_switched_off
        if (last := state.last_seen.get(name)) and (last.outlives_its_instance or last.is_switched_off):
            return True
        return name in nodes and await self.nodes.was_deleted_with_its_instance(name, last.uid if last else None)

    async def _try_directly(self, key: Key, cut_off: list[Pod], reports: dict[str, RouterReport]) -> set[str]:
        """Where no router can speak for a pod, the operator's own try stands in. Returns the uids that answer."""
        contacts = contacts_by_pod(cut_off, reports)
        return await self.poller.healthy(key, (p for p in cut_off if not p.is_terminating and not contacts[p.uid]))


def _ready_uids(pods: list[Pod]) -> frozenset[str]:
    return frozenset(pod.uid for pod in pods if pod.is_ready)
