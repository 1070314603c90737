"""Works out which of a resource's pods can be reached, and which are lost with their node.

Kubernetes alone cannot tell. It calls a dead node's pods Ready for most of a minute. It calls a healthy node's pods not
ready when only the kubelet's path to the API server is cut. So the routers' own reports decide:

- A pod is *heard* if any router's last poll reached it. A router is heard if it gave its report.
- An engine is *serving* if any router uses it, or did a few seconds ago.
- A pod is *silent* if those who poll it have not heard it for a few seconds.
- A pod is *lost* if Kubernetes calls its node unreachable, and it has been silent for `recovery.lostNodeSeconds`.

The clocks are kept in memory. A new leader starts them again, which can only delay a replacement.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpush_common.router_contract import Contact, RouterReport
from kvpush_operator.views.pods import Pod

SILENT_SECONDS = 5  # less than this may be one missed poll, or a crash that the kubelet is about to report
REMEMBERED_SECONDS = 3600  # for which a pod on an unreachable node is remembered after it has gone


class Loss(NamedTuple):
    pod: str
    node: str
    at: str


@dataclass(frozen=True)
class Reachability:
    """What is known now. It holds no times, so it differs from the last one only when there is something to act on."""

    refusals: Mapping[str, str | None] = field(default_factory=dict)  # by router pod, for each that gave a report
    serving: frozenset[str] = frozenset()  # pod uids, like the next two
    silent: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()
    were_lost: frozenset[Loss] = frozenset()  # even once those pods have gone
    unreachable_nodes: frozenset[str] = frozenset()  # those that hold its pods, or lately did
    kubelets_are_quiet: bool = False  # on every router's node, so Kubernetes is about to mark them all as not ready

    def is_serving(self, pod: Pod) -> bool:
        """Whether it can take requests. A pod's readiness decides only if the routers have nothing to say."""
        if pod.is_terminating or pod.uid in self.serving:
            return not pod.is_terminating
        return pod.is_ready and pod.uid not in self.silent and (pod.is_router or not self.refusals)

    def is_cut_off(self, pod: Pod) -> bool:
        return pod.spec.node_name in self.unreachable_nodes


class ReachabilityTracker:
    """Turns each round of polls into a Reachability."""

    def __init__(self) -> None:
        self.reachability = Reachability()
        self._ever_heard: set[str] = set()
        self._silent_since: dict[str, float] = {}
        self._served_at: dict[str, float] = {}
        self._refusing_since: dict[str, float] = {}
        self._cut_off: dict[str, tuple[Pod, float]] = {}  # by uid, with when it was last seen

    @property
    def cut_off_pods(self) -> list[Pod]:
        """The pods that were on a node when it became unreachable. They may be running, even if they are deleted."""
        return [pod for pod, _ in self._cut_off.values()]

    def nodes_in_doubt(self, pods: Sequence[Pod]) -> set[str]:
        """The nodes worth reading. Kubernetes marks an unreachable node's pods as not ready, so the rest are well."""
        doubtful = (pod for pod in pods if not pod.is_ready or pod.uid in self._silent_since)
        return {pod.spec.node_name for pod in (*doubtful, *self.cut_off_pods) if pod.spec.node_name}

    def update(
        self,
        pods: Sequence[Pod],
        reports: Mapping[str, RouterReport],
        unreachable_nodes: Collection[str],
        answered: Collection[str],
        lost_seconds: float,
        now: float,
        kubelets_are_quiet: bool = False,
    ) -> Reachability:
        """`reports` is by router uid. `answered` has the uids of the pods that the operator itself has reached."""
        self._remember_cut_off(pods, unreachable_nodes, now)
        contacts = contacts_by_pod(pods, reports)
        heard = {uid for uid, said in contacts.items() if said - {Contact.SILENT}} | set(answered)
        self._ever_heard = (self._ever_heard | heard) & contacts.keys()
        self._silent_since = {
            pod.uid: self._silent_since[pod.uid]
            if pod.uid in self._silent_since
            else self._first_silent(pod, pods, heard, now)
            for pod in pods
            if pod.uid not in heard and self._should_be_heard(pod, contacts[pod.uid])
        }
        self._served_at = {uid: at for uid, at in self._served_at.items() if uid in contacts}
        self._served_at |= {uid: now for uid, said in contacts.items() if Contact.SERVING in said}
        refusing = {uid for uid, report in reports.items() if report.refusal}
        # In an outage there is no time to wait and see. Otherwise one router may only be a little behind another.
        patience = 0 if reports and len(refusing) == len(reports) else SILENT_SECONDS
        self._refusing_since = {uid: self._refusing_since.get(uid, now) if patience else now for uid in refusing}
        refusing = {uid for uid, since in self._refusing_since.items() if now - since >= patience}
        has_witness = self._has_witness(pods, reports)
        overdue = {uid for uid, since in self._silent_since.items() if now - since >= lost_seconds}
        may_be_lost = (pod for pod in pods if pod.uid in overdue and pod.uid in self._cut_off)
        lost = [pod for pod in may_be_lost if has_witness or pod.is_router or pod.is_terminating]
        losses = (Loss(pod.name, pod.spec.node_name or "", pod.readiness_changed_at) for pod in lost)
        self.reachability = Reachability(
            refusals={
                pod.name: reports[pod.uid].refusal if pod.uid in refusing else None
                for pod in pods
                if pod.uid in reports
            },
            serving=frozenset(pod.uid for pod in pods if self._has_just_served(pod, patience, now)),
            silent=frozenset(uid for uid, since in self._silent_since.items() if now - since >= patience),
            lost=frozenset(pod.uid for pod in lost),
            were_lost=frozenset(
                each for each in (*self.reachability.were_lost, *losses) if each.node in unreachable_nodes
            ),
            unreachable_nodes=frozenset(pod.spec.node_name or "" for pod in self.cut_off_pods),
            kubelets_are_quiet=kubelets_are_quiet,
        )
        return self.reachability

    def _remember_cut_off(self, pods: Sequence[Pod], unreachable_nodes: Collection[str], now: float) -> None:
        known = self._cut_off | {pod.uid: (pod, now) for pod in pods}
        self._cut_off = {
            uid: (pod, seen_at)
            for uid, (pod, seen_at) in known.items()
            if pod.spec.node_name in unreachable_nodes and now - seen_at < REMEMBERED_SECONDS
        }

    def _has_just_served(self, pod: Pod, patience: float, now: float) -> bool:
        """A missed poll is forgiven, unless the pod's own kubelet has also found it not ready."""
        is_forgiven = pod.is_ready or pod.uid in self._cut_off
        return now - self._served_at.get(pod.uid, -math.inf) <= (patience if is_forgiven else 0)

    def _first_silent(self, pod: Pod, pods: Sequence[Pod], heard: Collection[str], now: float) -> float:
        """A pod that nobody polls, such as one that is loading, has been silent for as long as the rest of its node."""
        if pod.uid not in self._cut_off or pod.uid in self._ever_heard:
            return now
        neighbours = [
            each.uid for each in pods if each.spec.node_name == pod.spec.node_name and not each.is_terminating
        ]
        times = [self._silent_since[uid] for uid in neighbours if uid in self._silent_since]
        return now if any(uid in heard for uid in neighbours) else max(times, default=now)

    def _should_be_heard(self, pod: Pod, said: Collection[Contact]) -> bool:
        """Whether its silence means anything. An engine that is loading is silent, and so is a hidden router."""
        if pod.uid in self._cut_off:
            return True
        if pod.is_router:
            return pod.uid in self._ever_heard and not pod.is_terminating
        # A pod that Kubernetes calls not ready keeps the clock that it has, for its node may yet prove unreachable.
        return bool(said) and (pod.is_ready or pod.uid in self._ever_heard)

    def _has_witness(self, pods: Sequence[Pod], reports: Mapping[str, RouterReport]) -> bool:
        """False while the routers are cut off or silent too, since they may be using these engines.

        Routers that have never given a report may be hidden by a NetworkPolicy. Waiting for those would never end, so
        the operator's own try then decides.
        """
        routers = [pod for pod in pods if pod.is_router and pod.is_ready]
        if reports or routers:
            return bool(reports) or not any(pod.uid in self._ever_heard for pod in routers)
        return not any(pod.is_router for pod in self.cut_off_pods)


def contacts_by_pod(pods: Sequence[Pod], reports: Mapping[str, RouterReport]) -> dict[str, set[Contact]]:
    """Returns all that the routers say of each pod, by its uid. The port is ignored, since a sidecar may change it."""
    by_host = defaultdict(set)
    for report in reports.values():
        for url, contact in report.endpoints.items():
            by_host[url.rpartition(":")[0]].add(contact)
    of_engines = {pod.uid: by_host[pod.url.rpartition(":")[0]] if pod.url else set() for pod in pods}
    return of_engines | {pod.uid: {Contact.SERVING} if pod.uid in reports else set() for pod in pods if pod.is_router}
