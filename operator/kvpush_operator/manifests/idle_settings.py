"""Finds settings that do nothing, given the rest of the spec."""

from collections.abc import Iterator

from kvpush_common import labels
from kvpush_connector.contract import Connector, Role
from kvpush_operator.api.spec import PairingPolicy, Spec
from kvpush_operator.manifests.built_pods import Fault


def find_idle_settings(spec: Spec) -> Iterator[Fault]:
    given, transfer = spec.explicit(), spec.kv_transfer
    is_stock = transfer.connector is not Connector.KV_PUSH
    stock = f"{transfer.connector} ignores this. Only KVPush"
    idle = {
        "objectives": is_stock and f"with {transfer.connector} they are only measured. Only KVPush can aim at them",
        "kvTransfer.pushWhilePrefilling": is_stock and f"{stock} pushes while it prefills",
        "router.resumeStreams": is_stock and f"{stock} resumes streams",
        "recovery.quarantineSeconds": is_stock and f"{stock} keeps blocks in quarantine",
        "networkPolicy.metricsFrom": not spec.network_policy.enabled
        and "no effect, since networkPolicy is not enabled",
        "hardware.profile": all(spec.role(role).hardware.profile for role in Role) and "both roles replace this",
        "pairing.policy": spec.pairing.policy is PairingPolicy.TOPOLOGY
        and not any(spec.profile_of(role).network_layers for role in Role)
        and "this acts as Uniform, unless the nodes have AWS's network layer labels",
    }
    for role in Role:
        sizes = spec.role(role).parallelism
        idle[f"{role}.parallelism.expert"] = sizes.tensor * sizes.data == 1 and "no effect, with one GPU in each stage"
    for field, why in idle.items():
        if why and _has(given, field.split(".")):
            yield ("spec", *field.split(".")), why
    for part in ("engine", *map(str, Role), labels.ROUTER_ROLE):
        for kind, names in getattr(spec, part).pod_template.metadata.explicit().items():
            for name in (name for name in names if name.startswith(labels.PREFIX)):
                yield ("spec", part, "podTemplate", "metadata", kind, name), f"ignored: {labels.PREFIX} is kvpush's own"


def _has(part: object, path: list[str]) -> bool:
    return not path or (isinstance(part, dict) and path[0] in part and _has(part[path[0]], path[1:]))
