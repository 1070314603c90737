"""Rules that a schema cannot express. Each stands in CEL, for the API server, beside its Python form."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kvpush_operator.api.spec import Spec

ENGINE_CONTAINER = "vllm"
ROUTER_CONTAINER = "router"
OWN_VOLUME_PREFIX = "kvpush-"

# The resource names a Service, whose name must be one DNS label that starts with a letter.
NAME_PATTERN = r"^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
NAME_MESSAGE = "the name must start with a letter and hold at most 63 lower-case letters, digits and dashes"

OWNED_FLAGS = {
    "tensor-parallel-size": "use parallelism.tensor",
    "served-model-name": "use model.servedNames",
    "revision": "use model.revision",
    "model": "use model.uri",
    "kv-transfer-config": "use kvTransfer",
    "shutdown-timeout": "use drainTimeoutSeconds",
    "host": "engines listen on the pod's address",
    "port": "engines listen on the pod's port named http",
}


@dataclass(frozen=True)
class Rule:
    path: str  # below spec: where the error is reported, and what `self` is in CEL
    message: str
    cel: str
    holds: Callable[[Any], bool]


def _no_item_matches(path: str, pattern: str, message: str) -> Rule:
    return Rule(
        path,
        message,
        f"self.all(item, !item.matches({json.dumps(pattern)}))",
        lambda items: not any(re.search(pattern, item) for item in items),
    )


def _is_zero(count: int | str) -> bool:
    return count in (0, "0%")


def _rules() -> Iterator[Rule]:
    yield Rule(
        "",
        "prefill's and decode's parallelism.tensor cannot be paired: one must be a multiple of the other",
        "self.prefill.parallelism.tensor % self.decode.parallelism.tensor == 0"
        " || self.decode.parallelism.tensor % self.prefill.parallelism.tensor == 0",
        lambda spec: (
            spec.prefill.parallelism.tensor % spec.decode.parallelism.tensor == 0
            or spec.decode.parallelism.tensor % spec.prefill.parallelism.tensor == 0
        ),
    )
    yield Rule(
        "placement",
        "set zone or zoneID, not both",
        "!(has(self.zone) && has(self.zoneID))",
        lambda placement: not (placement.zone and placement.zone_id),
    )
    yield Rule(
        "rollout",
        "maxSurge and maxUnavailable cannot both be 0: no rollout could move",
        "!(string(self.maxSurge) in ['0', '0%'] && string(self.maxUnavailable) in ['0', '0%'])",
        lambda rollout: not (_is_zero(rollout.max_surge) and _is_zero(rollout.max_unavailable)),
    )
    yield Rule(
        "router.service",
        "loadBalancerClass needs type LoadBalancer",
        "!has(self.loadBalancerClass) || self.type == 'LoadBalancer'",
        lambda service: service.load_balancer_class is None or service.type == "LoadBalancer",
    )
    for part in ("engine", "prefill", "decode"):
        for flag, advice in OWNED_FLAGS.items():
            pattern = f"^--{flag.replace('-', '[-_]')}([=.]|$)"
            yield _no_item_matches(f"{part}.args", pattern, f"kvpush sets --{flag}: {advice}")


RULES = tuple(_rules())


def violations(spec: Spec) -> Iterator[tuple[str, str]]:
    """The path and message of each rule that the spec breaks."""
    for rule in RULES:
        value: Any = spec
        for name in filter(None, rule.path.split(".")):
            value = getattr(value, re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name))
        if not rule.holds(value):
            yield f"spec.{rule.path}".rstrip("."), rule.message
    for part in ("engine", "prefill", "decode"):
        yield from _template_violations(f"spec.{part}.podTemplate", getattr(spec, part).pod_template, ENGINE_CONTAINER)
    yield from _template_violations("spec.router.podTemplate", spec.router.pod_template, ROUTER_CONTAINER)


def _template_violations(path: str, template: dict[str, Any], own_container: str) -> Iterator[tuple[str, str]]:
    for name in template.keys() - {"metadata", "spec"}:
        yield f"{path}.{name}", "a pod template has only metadata and spec"
    pod = template.get("spec") or {}
    for index, container in enumerate(pod.get("containers") or ()):
        if container.get("name") == own_container:
            for name in container.keys() & {"image", "command", "args"}:
                yield f"{path}.spec.containers[{index}].{name}", f"a template cannot change {own_container}'s {name}"
    for index, volume in enumerate(pod.get("volumes") or ()):
        if volume.get("name", "").startswith(OWN_VOLUME_PREFIX):
            yield f"{path}.spec.volumes[{index}]", f"volumes named {OWN_VOLUME_PREFIX}* are kvpush's own"
