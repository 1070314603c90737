"""Writes a layout into a resource."""

import math

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.sizing.prediction import Layout
from kvpush_capacity.traces.load import Load
from kvpush_common.kinds import INFERENCE, Manifest
from kvpush_operator.api.autoscaling import MOST_REPLICAS
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.spec import MOST_ROUTERS

# A router's CPU time, from docs/results.md, and the share of its one core that it should use.
REQUEST_SECONDS, EVENT_SECONDS, BUSY_SHARE = 1e-3, 3.5e-5, 0.6
KEPT_BY_KUBECTL = "kubectl.kubernetes.io/"


def resource_for(inference: Inference, layout: Layout, objectives: Objectives, load: Load, rate: float) -> Manifest:
    """All else is kept. The objectives are set, since routers were simulated with them."""
    if max(layout.prefills, layout.decodes) > MOST_REPLICAS:
        raise CapacityError(f"it takes {layout}, and a role may have {MOST_REPLICAS}. Divide the rate among resources")
    spec = inference.spec.explicit()
    for role, kind, count in (("prefill", layout.prefill, layout.prefills), ("decode", layout.decode, layout.decodes)):
        own = spec[role] = spec.get(role, {}) | {"replicas": count}
        if not count:
            own.pop("autoscaling", None)
            continue
        own["parallelism"] = own.get("parallelism", {}) | {"tensor": kind.tensor}
        if limits := own.get("autoscaling"):  # whose count would otherwise overrule this one
            limits |= {"minReplicas": min(count, limits.get("minReplicas", 1)), "maxReplicas": count}
    if "maxGPUs" in spec.get("autoscaling", {}):
        spec["autoscaling"]["maxGPUs"] = layout.gpus
        if not any("autoscaling" in spec[role] for role in ("prefill", "decode")):
            del spec["autoscaling"]["maxGPUs"]
    if not layout.prefills:  # which would refuse every request
        spec.get("router", {}).pop("fallbackPolicy", None)
    routers = math.ceil(rate * (REQUEST_SECONDS + EVENT_SECONDS * load.answer_tokens) / BUSY_SHARE)
    if routers > inference.spec.router.replicas:
        spec["router"] = spec.get("router", {}) | {"replicas": min(routers, MOST_ROUTERS)}
    spec["objectives"] = objectives.as_spec
    metadata: Manifest = {"name": inference.name} | ({"namespace": inference.namespace} if inference.namespace else {})
    for field, marks in inference.marks.items():
        if kept := {name: value for name, value in marks.items() if not name.startswith(KEPT_BY_KUBECTL)}:
            metadata[field] = kept
    return {"apiVersion": INFERENCE.api_version, "kind": INFERENCE.name, "metadata": metadata, "spec": spec}
