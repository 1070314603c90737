"""Builds an engine pod's node selection, affinity and resource requests."""

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_operator.api import profiles
from kvpush_operator.api.profiles import Profile
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.spec import RoleSpec
from kvpush_operator.manifests.pods import without_empty


def build_scheduling(inference: Inference, pairing_key: str) -> Manifest:
    profile, placement = inference.spec.profile, inference.spec.placement
    node_selector = {
        profiles.INSTANCE_TYPE_LABEL: profile.instance_type,
        profiles.ZONE_LABEL: placement.zone,
        profiles.ZONE_ID_LABEL: placement.zone_id,
    }
    peers = {"labelSelector": {"matchLabels": {labels.INSTANCE: inference.name, labels.PAIRING_KEY: pairing_key}}}
    # EFA does not cross zones. Only AWS nodes are sure to have the label, and a pod cannot land on a node without it.
    same_zone = peers | {"topologyKey": profiles.ZONE_LABEL}
    required = [same_zone] if profile.efas else []
    preferred = [] if profile.efas else [{"weight": 100, "podAffinityTerm": same_zone}]
    # Only preferred: Karpenter cannot launch a node for a required rule on a network layer.
    preferred += [
        {"weight": 25 * depth, "podAffinityTerm": peers | {"topologyKey": label}}
        for depth, label in enumerate(profiles.NETWORK_LAYER_LABELS[: profile.network_layers], start=1)
    ]
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": required,
        "preferredDuringSchedulingIgnoredDuringExecution": preferred,
    }
    gpu_toleration = {"key": profiles.GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
    return {
        "nodeSelector": without_empty(node_selector),
        "affinity": {"podAffinity": without_empty(affinity)},
        "tolerations": [gpu_toleration] if profile.has_gpus else [],
    }


def build_resources(profile: Profile, role: RoleSpec) -> Manifest:
    ranks = role.parallelism.tensor
    devices = {profiles.GPU_RESOURCE: ranks * profile.has_gpus, profiles.EFA_RESOURCE: ranks * profile.efas}
    limits: Manifest = {name: str(count) for name, count in devices.items() if count}
    if profile.memory_gib:
        limits["memory"] = f"{ranks * profile.memory_gib}Gi"
    # No CPU limit: throttling an engine's busy loop stalls its GPUs.
    requests = limits | ({"cpu": str(ranks * profile.cpus)} if profile.cpus else {})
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
