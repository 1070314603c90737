"""Builds the CRD of InferenceRole: a small child that gives each role a scale subresource. A resource has only one."""

from typing import Annotated

from pydantic import Field

from kvpush_common.kinds import INFERENCE_ROLE, Manifest
from kvpush_operator.api.autoscaling import MOST_REPLICAS
from kvpush_operator.api.base import Int, Part
from kvpush_operator.api.crd import custom_resource_definition, structural_schema


class ScaleSpec(Part):
    replicas: Annotated[Int, Field(ge=0, le=MOST_REPLICAS)]
    """How many engines the role should have. It holds until someone sets it again, or edits the role's replicas."""


class ScaleStatus(Part):
    replicas: int = 0
    """Engines that run or are starting, of any revision."""
    ready: int = 0
    """Those of them that can serve."""
    selector: str | None = None
    """Selects one pod of each engine, since an HPA takes the number of pods for that of replicas."""


def build_role_crd() -> Manifest:
    parts = {
        "spec": structural_schema(ScaleSpec) | {"description": "What `kubectl scale`, an HPA or KEDA asks for."},
        "status": structural_schema(ScaleStatus) | {"description": "What is running."},
    }
    description = "The number of engines in one role of a DisaggregatedInference. The operator makes these."
    counts = {"Desired": ".spec.replicas", "Current": ".status.replicas", "Ready": ".status.ready"}
    paths = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    return custom_resource_definition(
        INFERENCE_ROLE,
        {"type": "object", "description": description, "required": ["spec"], "properties": parts},
        [{"name": name, "type": "integer", "jsonPath": path} for name, path in counts.items()],
        subresources={"scale": paths | {"labelSelectorPath": ".status.selector"}},
    )
