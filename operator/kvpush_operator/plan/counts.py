"""Decides how many engines and routers a resource should have, when more than its spec can say so.

`kubectl scale`, an HPA or KEDA set a count on a role's InferenceRole, or on the routers' Deployment. **The last to set
a count wins**: that one holds until the spec's own count is edited. To tell an edit from a count that is merely
different, each of those objects has a note of the spec's count as the operator last saw it.

A role with `autoscaling` is the exception. It has the built-in autoscaler's count, which its InferenceRole only shows.
"""

from dataclasses import replace

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_operator.api.layout_rules import MOST_ENDPOINTS
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.spec import RoleSpec, Spec
from kvpush_operator.api.status import Wakefulness
from kvpush_operator.plan.forced_roll import with_forced_roll
from kvpush_operator.plan.observed import Observed
from kvpush_operator.views.base import small_number
from kvpush_operator.views.workloads import Scalable

AUTOSCALED_TO = "autoscaled to "  # starts the note of such a role


def note_of(spec_count: int | None, autoscaled_to: int | None = None) -> dict[str, str]:
    noted = f"{AUTOSCALED_TO}{autoscaled_to}" if autoscaled_to else "" if spec_count is None else str(spec_count)
    return {labels.SPEC_COUNT_ANNOTATION: noted}


def winning_count(spec_count: int | None, live: Scalable | None) -> int:
    """Taking the count out of the spec keeps one that another has set, so that it can be handed over to an HPA."""
    if live is not None and (noted := live.metadata.annotations.get(labels.SPEC_COUNT_ANNOTATION)) is not None:
        is_unedited = note_of(spec_count)[labels.SPEC_COUNT_ANNOTATION] == noted
        if is_unedited or (spec_count is None and str(live.spec.replicas) != noted):
            return live.spec.replicas
    return 1 if spec_count is None else spec_count


def count_limits(own: RoleSpec) -> tuple[int, int]:
    """Returns the fewest and the most engines that the role may have while it is awake."""
    most = MOST_ENDPOINTS // own.parallelism.data
    if not own.autoscaling:
        return 0, most
    most = min(most, own.autoscaling.max_replicas)
    return min(most, max(1, own.autoscaling.min_replicas)), most


def awake_counts(spec: Spec, observed: Observed) -> dict[Role, int]:
    """Until the autoscaler has decided, a role keeps the count that it had, as far as the limits allow."""
    counts: dict[Role, int] = {}
    for role in Role:
        own, (fewest, most) = spec.role(role), count_limits(spec.role(role))
        live = observed.scales.get(role)
        decided = (getattr(observed.autoscaling, role) or _noted_as_autoscaled(live)) if own.autoscaling else None
        counts[role] = min(most, max(fewest, decided or winning_count(own.replicas, live)))
    while (budget := spec.autoscaling.max_gpus) and sum(counts[r] * spec.role(r).gpus for r in Role) > budget:
        can_shrink = [r for r in Role if spec.role(r).autoscaling and counts[r] > count_limits(spec.role(r))[0]]
        if not can_shrink:
            break
        counts[max(can_shrink, key=counts.__getitem__)] -= 1
    return counts


def _noted_as_autoscaled(live: Scalable | None) -> int | None:
    """The note can have a count before the status does."""
    noted = live.metadata.annotations.get(labels.SPEC_COUNT_ANNOTATION, "") if live else ""
    count = noted.removeprefix(AUTOSCALED_TO)
    return (small_number(count) or None) if count != noted else None


def as_it_should_run(inference: Inference, observed: Observed) -> Inference:
    """Returns the resource as if its spec had those counts, which restart nothing, and any forced roll."""
    spec = inference.spec
    is_asleep = observed.wakefulness(spec) is Wakefulness.ASLEEP
    counts = {str(role): 0 if is_asleep else count for role, count in awake_counts(spec, observed).items()}
    counts[labels.ROUTER_ROLE] = winning_count(spec.router.replicas, observed.router)
    parts = {name: getattr(spec, name).model_copy(update={"replicas": count}) for name, count in counts.items()}
    return replace(inference, spec=with_forced_roll(spec.model_copy(update=parts), observed))
