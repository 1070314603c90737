"""PodDisruptionBudgets, which let a node drain take engines and routers only a few at a time."""

from collections.abc import Collection, Mapping

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rollout_limits import BOTH_ROLES, may_evict
from kvpush_operator.manifests import meta


def engine_budgets(inference: Inference) -> dict[str, list[str]]:
    """Returns the roles of each budget that engines can have, by its full name."""
    shared = {meta.child_name(inference, BOTH_ROLES): [str(role) for role in Role]}
    return shared | {meta.child_name(inference, role): [str(role)] for role in Role}


def build_budgets(inference: Inference, must_stay: Mapping[str, int], cut_off_roles: Collection[str]) -> list[Manifest]:
    """Builds the usual budgets, but for those in `must_stay`, which gives a least number of pods by a budget's name.

    Kubernetes counts pods, and evicting any pod stops its whole engine. So `maxUnavailable` is not multiplied by an
    engine's pods: that many evictions could then hit as many engines. The rest of a stopped engine may always go.
    """
    spec = inference.spec

    def budget(name: str, roles: list[str], unavailable: int) -> Manifest:
        body = {
            "selector": meta.selector_of_roles(inference, roles),
            **({"minAvailable": must_stay[name]} if name in must_stay else {"maxUnavailable": unavailable}),
            # A pod whose kubelet is cut off counts as unhealthy, though it may be serving.
            "unhealthyPodEvictionPolicy": "IfHealthyBudget" if set(roles) & set(cut_off_roles) else "AlwaysAllow",
        }
        own_labels = {labels.INSTANCE: inference.name}
        return meta.child(kinds.DISRUPTION_BUDGET, inference, meta.child_name(inference, name), own_labels, spec=body)

    router = budget(labels.ROUTER_ROLE, [labels.ROUTER_ROLE], 1)
    # A budget for each role would let two lone engines go at once.
    if BOTH_ROLES in must_stay or all(spec.desired(role) <= 1 for role in Role):
        return [budget(BOTH_ROLES, list(Role), 1), router]
    return [*(budget(role, [role], may_evict(spec, role)) for role in Role), router]
