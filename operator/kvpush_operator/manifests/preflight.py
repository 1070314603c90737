"""The pod that checks one role of a new revision. It is that role's pod, less its devices and all that serves."""

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector import contract
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import meta, pods
from kvpush_operator.manifests.engines import build_stateful_set
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.merge import merge_list
from kvpush_operator.views.workloads import Pins

LONGEST_SECONDS = 3600  # with the pull of its image
RESOURCES = {"requests": {"cpu": "500m", "memory": "2Gi"}, "limits": {"memory": "8Gi"}}
ONLY_FOR_SERVING = ("ports", *pods.PROBES, "lifecycle")


def preflight_label(number: int, role: Role) -> str:
    return f"{number}-{role}"


def build_preflight_pod(
    inference: Inference, role: Role, number: int, installation: Installation, pins: Pins
) -> Manifest:
    """It keeps the engine's node selection, since only those nodes may have the weights. That also pulls the image."""
    template = build_stateful_set(inference, role, 1, installation, pins=pins)["spec"]["template"]
    spec, theirs = template["spec"], template["metadata"]["labels"]
    engine, *sidecars = spec["containers"]
    variables = {
        contract.PREFLIGHT_VARIABLE: inference.spec.role(role).shape.to_json(),
        "NVIDIA_VISIBLE_DEVICES": "void",  # CUDA images ask for all, and would get the GPUs of the node's engines
    }
    engine = {name: value for name, value in engine.items() if name not in ONLY_FOR_SERVING} | {
        "env": merge_list("env", engine["env"], [pods.env_value(name, value) for name, value in variables.items()]),
        "resources": _resources(engine),
    }
    engines = {"labelSelector": meta.selector_of_roles(inference, list(Role)), "topologyKey": "kubernetes.io/hostname"}
    beside_engines = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": engines}]}
    affinity = {"nodeAffinity": spec["affinity"].get("nodeAffinity"), "podAffinity": beside_engines}
    changes = {
        "initContainers": list(map(_without_devices, spec["initContainers"])),
        "containers": [engine, *map(_without_devices, sidecars)],
        "affinity": pods.without_empty(affinity),
        "topologySpreadConstraints": None,
        "resourceClaims": None,
        "resources": None,
        "readinessGates": [{"conditionType": labels.PREFLIGHT}],  # never met, so no Service of the user's lists it
        "restartPolicy": "Never",
        "activeDeadlineSeconds": LONGEST_SECONDS,
        "terminationGracePeriodSeconds": 1,
    }
    own_labels = {name: value for name, value in theirs.items() if not name.startswith(labels.PREFIX)}
    own_labels |= meta.selector(inference, labels.PREFLIGHT_ROLE) | {labels.PREFLIGHT: preflight_label(number, role)}
    pod = meta.child(kinds.POD, inference, "", own_labels, spec=pods.without_empty(spec | changes))
    name = meta.child_name(inference, labels.PREFLIGHT_ROLE, role, "")
    pod["metadata"] |= {"generateName": name, "annotations": template["metadata"]["annotations"]}
    return pod


def _resources(engine: Manifest) -> Manifest:
    """A quota may demand a CPU limit, which the user has then given the engine."""
    has_limit = "cpu" in engine.get("resources", {}).get("limits", {})
    return RESOURCES | {"limits": RESOURCES["limits"] | ({"cpu": "2"} if has_limit else {})}


def _without_devices(container: Manifest) -> Manifest:
    amounts = {
        side: {name: amount for name, amount in given.items() if "/" not in name}
        for side in ("requests", "limits")
        if (given := container.get("resources", {}).get(side))
    }
    return {name: value for name, value in container.items() if name != "ports"} | {"resources": amounts}
