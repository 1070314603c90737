"""PodDisruptionBudgets, which let a node drain take engines and routers only a few at a time."""

from collections.abc import Collection

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.manifests import meta


def build_budgets(inference: Inference, stuck_roles: Collection[str]) -> list[Manifest]:
    """Builds one budget for each role. It is lifted while one of its pods cannot start, or a drain would never end."""
    spec = inference.spec

    def budget(name: str, roles: list[str], unavailable: int) -> Manifest:
        body = {
            "selector": meta.selector_of_roles(inference, roles),
            "maxUnavailable": "100%" if any(role in stuck_roles for role in roles) else unavailable,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        }
        own_labels = {labels.INSTANCE: inference.name}
        return meta.child(kinds.DISRUPTION_BUDGET, inference, meta.child_name(inference, name), own_labels, spec=body)

    def may_evict(role: Role) -> int:
        """A drain may evict `rollout.maxUnavailable` engines at once, and always one. Of several, one always stays."""
        _, unavailable = resolve_limits(spec.desired(role), spec.rollout.max_surge, spec.rollout.max_unavailable)
        return max(1, min(unavailable, spec.desired(role) - 1))

    router = budget(labels.ROUTER_ROLE, [labels.ROUTER_ROLE], 1)
    if all(spec.desired(role) <= 1 for role in Role):  # a budget for each role would let both engines go at once
        return [budget("engines", list(Role), 1), router]
    return [*(budget(role, [role], may_evict(role)) for role in Role), router]
