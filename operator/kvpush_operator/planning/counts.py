"""Decides how many engines and routers a resource should have, when more than its spec can say so.

`kubectl scale`, an HPA or KEDA set a count on a role's InferenceRole, or on the routers' Deployment. **The last to set
a count wins**: that one holds until the spec's own count is edited. To tell an edit from a count that is merely
different, each of those objects has a note of the spec's count as the operator last saw it.
"""

from dataclasses import replace

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_operator.api.layout_rules import MOST_ENDPOINTS
from kvpush_operator.api.resource import Inference
from kvpush_operator.planning.observed import Observed
from kvpush_operator.views.workloads import Scalable


def note_of(spec_count: int | None) -> dict[str, str]:
    return {labels.SPEC_COUNT_ANNOTATION: "" if spec_count is None else str(spec_count)}


def winning_count(spec_count: int | None, live: Scalable | None) -> int:
    """Taking the count out of the spec keeps one that another has set, so that it can be handed over to an HPA."""
    if live is not None and (noted := live.metadata.annotations.get(labels.SPEC_COUNT_ANNOTATION)) is not None:
        is_unedited = note_of(spec_count)[labels.SPEC_COUNT_ANNOTATION] == noted
        if is_unedited or (spec_count is None and str(live.spec.replicas) != noted):
            return live.spec.replicas
    return 1 if spec_count is None else spec_count


def with_winning_counts(inference: Inference, observed: Observed) -> Inference:
    """Returns the resource as if its spec had those counts. No count is part of a revision, so nothing restarts."""
    spec = inference.spec
    counts = {labels.ROUTER_ROLE: winning_count(spec.router.replicas, observed.router)}
    for role in Role:
        count = winning_count(spec.role(role).replicas, observed.scales.get(role))
        counts[role] = min(count, MOST_ENDPOINTS // spec.role(role).parallelism.data)
    parts = {str(name): getattr(spec, name).model_copy(update={"replicas": count}) for name, count in counts.items()}
    return replace(inference, spec=spec.model_copy(update=parts))
