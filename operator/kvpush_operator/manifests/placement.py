"""Builds an engine pod's node selection, affinity and resource requests."""

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api import profiles
from kvpush_operator.api.profiles import Profile
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.spec import RoleSpec
from kvpush_operator.manifests.pods import without_empty

MOST_WEIGHT = 100  # of one affinity term
# Karpenter first takes every preference as a rule, and would launch a node for each engine to keep them apart. When it
# cannot meet them all, it drops the heaviest and tries again. So the lightest names a label that no node has, which
# makes it drop them all. Kubernetes' own scheduler ignores that one, and still spreads engines over existing nodes.
NO_NODES_LABEL = "kvpush.io/on-no-node"
WORKING_GIB = 32  # for each rank: the least memory that is left to vLLM itself beside an offload tier


def build_scheduling(inference: Inference, role: Role, pairing_key: str, version: int, zone: str | None) -> Manifest:
    """`version` is the pod template's, and `zone` the one that the resource keeps to where its spec names none."""
    profile, placement = inference.spec.profile_of(role), inference.spec.placement
    node_selector = {
        profiles.INSTANCE_TYPE_LABEL: profile.instance_type,
        profiles.ZONE_LABEL: placement.zone or zone,
        profiles.ZONE_ID_LABEL: placement.zone_id,
    }
    peer_labels = {labels.INSTANCE: inference.name, labels.PAIRING_KEY: pairing_key}
    peers = {"labelSelector": {"matchLabels": peer_labels}}
    # EFA does not cross zones. Only AWS nodes are sure to have the label, and a pod cannot land on a node without it.
    same_zone = peers | {"topologyKey": profiles.ZONE_LABEL}
    required = [same_zone] if profile.efas else []
    preferred: list[Manifest] = [] if profile.efas else [{"weight": 100, "podAffinityTerm": same_zone}]
    # Only preferred: Karpenter cannot launch a node for a required rule on a network layer.
    preferred += [
        {"weight": 25 * depth, "podAffinityTerm": peers | {"topologyKey": label}}
        for depth, label in enumerate(profiles.NETWORK_LAYER_LABELS[: profile.network_layers], start=1)
    ]
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": required,
        "preferredDuringSchedulingIgnoredDuringExecution": preferred,
    }
    apart = _spread(peer_labels, role, sum(term["weight"] for term in preferred) if profile.efas else None)
    if version >= 4:
        apart.append({"weight": 1, "podAffinityTerm": peers | {"topologyKey": NO_NODES_LABEL}})
    anti_affinity = {"preferredDuringSchedulingIgnoredDuringExecution": apart} if version >= 2 else None
    gpu_toleration = {"key": profiles.GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
    return {
        "nodeSelector": without_empty(node_selector),
        "affinity": without_empty({"podAffinity": without_empty(affinity), "podAntiAffinity": anti_affinity}),
        "tolerations": [gpu_toleration] if profile.has_gpus else [],
    }


def _spread(peer_labels: dict[str, str], role: Role, layers_weight: int | None) -> list[Manifest]:
    """Prefers a node that has none of the engine's peers, so that one node cannot take them all.

    A peer's own node shares every network layer with it, so this must outweigh all of those. The layers then choose
    among the other nodes. Where the zone is only preferred, this must weigh less than that, since zones cannot pair.
    """

    def term(weight: int, matching: dict[str, str]) -> Manifest:
        others = {"labelSelector": {"matchLabels": matching}, "topologyKey": "kubernetes.io/hostname"}
        return {"weight": weight, "podAffinityTerm": others}

    total = 50 if layers_weight is None else layers_weight + 10
    terms = [term(min(MOST_WEIGHT, total - given), peer_labels) for given in range(0, total, MOST_WEIGHT)]
    same_role = term(25, peer_labels | {labels.ROLE: str(role)})  # so that a lost node leaves a pair
    return [*terms, same_role]


def offload_gib(role: RoleSpec) -> int:
    return -(-role.offload_bytes // 2**30)


def _memory_gib(profile: Profile, ranks: int, offload: int) -> int:
    """Adds the offload tier to the pod's share of a node. One that has the whole node makes room within that."""
    with_tier = min(ranks * profile.memory_gib + offload, profiles.NODE_GPUS * profile.memory_gib)
    return max(with_tier, ranks * WORKING_GIB + offload)


def build_resources(profile: Profile, role: RoleSpec) -> Manifest:
    ranks = role.shape.pod_ranks
    devices = {profiles.GPU_RESOURCE: ranks * profile.has_gpus, profiles.EFA_RESOURCE: ranks * profile.efas}
    limits: Manifest = {name: str(count) for name, count in devices.items() if count}
    if profile.memory_gib:
        limits["memory"] = f"{_memory_gib(profile, ranks, offload_gib(role))}Gi"
    # No CPU limit: throttling an engine's busy loop stalls its GPUs.
    requests = limits | ({"cpu": str(ranks * profile.cpus)} if profile.cpus else {})
    if role.offload_bytes:
        requests.setdefault("memory", f"{offload_gib(role)}Gi")
    # A name that the user gives is theirs on both sides, or our half could contradict their half.
    theirs = role.resources
    taken = theirs.requests.keys() | theirs.limits.keys()
    return without_empty(
        {
            "requests": {name: amount for name, amount in requests.items() if name not in taken} | theirs.requests,
            "limits": {name: amount for name, amount in limits.items() if name not in taken}
            | {name: amount for name, amount in theirs.requests.items() if name in devices}
            | theirs.limits,
        }
    )
