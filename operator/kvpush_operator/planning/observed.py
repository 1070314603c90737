"""Reads what matters out of a resource's live children."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property

import msgspec

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_common.plan import Plan
from kvpush_connector.contract import ContainerEnded, Identity, Role, Topology
from kvpush_connector.pair_rules import why_cannot_pair
from kvpush_operator.api import profiles
from kvpush_operator.api.rules import ENGINE_CONTAINER
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests.meta import HTTP_PORT, IMAGE_ANNOTATION, RANKS_ANNOTATION, TOPOLOGY_ANNOTATION
from kvpush_operator.pairing.pool import Member
from kvpush_operator.planning.revisions import pairing_key, revision
from kvpush_operator.planning.rollout import Goal, Group, resolve_limits


@dataclass(frozen=True, order=True)
class WarningEvent:
    seen_at: str
    message: str


@dataclass(frozen=True)
class Observed:
    stateful_sets: list[Manifest]
    pods: list[Manifest]
    router: Manifest | None = None
    plan: Plan | None = None
    warnings: Mapping[str, WarningEvent] = field(default_factory=dict)  # by the uid of the object that each is about
    identities: Mapping[tuple[Role, str], Identity] = field(default_factory=dict)  # of one engine, by role and revision

    @property
    def engine_pods(self) -> list[Manifest]:
        return [pod for pod in self.pods if label(pod, labels.ROLE) in tuple(Role)]

    @property
    def ready_routers(self) -> int:
        return sum(label(pod, labels.ROLE) == labels.ROUTER_ROLE and is_ready(pod) for pod in self.pods)

    @cached_property
    def groups(self) -> list[Group]:
        oldest_first = sorted(self.stateful_sets, key=lambda each: each["metadata"].get("creationTimestamp", ""))
        return [self._group(stateful_set) for stateful_set in oldest_first]

    def stateful_set(self, group: Group) -> Manifest | None:
        wanted = (group.role, group.revision)
        return next((each for each in self.stateful_sets if _role_and_revision(each) == wanted), None)

    def pods_of(self, stateful_set: Manifest) -> list[Manifest]:
        return [pod for pod in self.pods if _role_and_revision(pod) == _role_and_revision(stateful_set)]

    def pods_in(self, group: Group) -> list[Manifest]:
        return [pod for pod in self.pods if _role_and_revision(pod) == (group.role, group.revision)]

    def conflict(self, prefill_revision: str, decode_revision: str) -> str | None:
        """Why the engines of these revisions cannot hand KV to each other, if they have shown that."""
        prefill = self.identities.get((Role.PREFILL, prefill_revision))
        decode = self.identities.get((Role.DECODE, decode_revision))
        return why_cannot_pair(prefill, decode) if prefill and decode else None

    def groups_for_rollout(self, goals: Mapping[Role, Goal]) -> list[Group]:
        """New engines that cannot pair count as not ready, so that no more old ones are stopped for them."""
        if not self.conflict(goals[Role.PREFILL].revision, goals[Role.DECODE].revision):
            return self.groups
        rolling = {group.role for group in self.groups if group.revision != goals[group.role].revision}
        return [
            replace(group, ready=(False,) * group.replicas)
            if group.role in rolling and group.revision == goals[group.role].revision
            else group
            for group in self.groups
        ]

    def connector_image(self, key: str) -> str | None:
        """A pairing key keeps the connector that it was made with, so both roles always speak one protocol."""
        same_key = (each for each in self.stateful_sets if label(each, labels.PAIRING_KEY) == key)
        images = (each["metadata"].get("annotations", {}).get(IMAGE_ANNOTATION) for each in same_key)
        return next(filter(None, images), None)

    def _group(self, stateful_set: Manifest) -> Group:
        role, own_revision = _role_and_revision(stateful_set)
        pods = {pod["metadata"]["name"]: pod for pod in self.pods_of(stateful_set)}
        name = stateful_set["metadata"]["name"]
        replicas = [pods.pop(f"{name}-{ordinal}", None) for ordinal in range(stateful_set["spec"]["replicas"])]
        ready = tuple(pod is not None and is_ready(pod) for pod in replicas)
        return Group(Role(role), own_revision, label(stateful_set, labels.PAIRING_KEY), ready, stopping=len(pods))


def rollout_goals(spec: Spec) -> dict[Role, Goal]:
    return {
        role: Goal(
            revision(spec, role),
            pairing_key(spec),
            spec.desired(role),
            *resolve_limits(spec.desired(role), spec.rollout.max_surge, spec.rollout.max_unavailable),
        )
        for role in Role
    }


def label(manifest: Manifest, name: str) -> str:
    return str(manifest["metadata"].get("labels", {}).get(name, ""))


def is_ready(pod: Manifest) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    ready = any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def is_running(pod: Manifest) -> bool:
    """Its engine has passed its startup probe, whether or not it is ready."""
    containers = pod.get("status", {}).get("containerStatuses", ())
    return "podIP" in pod.get("status", {}) and any(
        c["name"] == ENGINE_CONTAINER and c.get("started") for c in containers
    )


def pod_url(pod: Manifest) -> str:
    address = pod["status"]["podIP"]
    return f"http://[{address}]:{HTTP_PORT}" if ":" in address else f"http://{address}:{HTTP_PORT}"


def ended_containers(pod: Manifest) -> list[ContainerEnded]:
    """Only what a kubelet has seen end. A pod that is deleted by force may well be running still."""
    engines = [each for each in pod.get("status", {}).get("containerStatuses", ()) if each["name"] == ENGINE_CONTAINER]
    ends = [
        each.get(state, {}).get("terminated", {}).get("finishedAt")
        for each in engines
        for state in ("state", "lastState")
    ]
    return [ContainerEnded(pod["metadata"]["uid"], datetime.fromisoformat(end).timestamp()) for end in ends if end]


def pod_member(pod: Manifest) -> Member:
    role, key = Role(label(pod, labels.ROLE)), label(pod, labels.PAIRING_KEY)
    return Member(pod["metadata"]["name"], role, key, pod_topology(pod) or Topology(), pod_ranks(pod))


def pod_ranks(pod: Manifest) -> int:
    ranks = pod["metadata"].get("annotations", {}).get(RANKS_ANNOTATION, "")
    return max(1, int(ranks)) if ranks.isdecimal() else 1


def pod_topology(pod: Manifest) -> Topology | None:
    try:
        return msgspec.json.decode(pod["metadata"]["annotations"][TOPOLOGY_ANNOTATION], type=Topology)
    except (KeyError, msgspec.DecodeError):
        return None


def topology_annotation(node: Manifest) -> dict[str, str]:
    topology = Topology(
        node=node["metadata"]["name"],
        zone=label(node, profiles.ZONE_LABEL) or None,
        zone_id=label(node, profiles.ZONE_ID_LABEL) or None,
        network_layers=tuple(filter(None, (label(node, name) for name in profiles.NETWORK_LAYER_LABELS))),
    )
    return {TOPOLOGY_ANNOTATION: json.dumps(msgspec.to_builtins(topology))}


def _role_and_revision(manifest: Manifest) -> tuple[str, str]:
    return label(manifest, labels.ROLE), label(manifest, labels.REVISION)
