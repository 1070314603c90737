"""Moves engines between the budget that the roles share and the budgets of each role, while a node may be draining.

Kubernetes answers 500 to the eviction of a pod that two budgets cover, which ends a `kubectl drain`. A pod that none
covers may be evicted even if it is the last. So each pod changes sides in one write, of a label. Meanwhile both sides
refuse every eviction with 429, which a drain retries.
"""

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import meta
from kvpush_operator.manifests.budgets import engine_budgets
from kvpush_operator.plan.actions import Action, Apply, Delete, label
from kvpush_operator.plan.observed import Observed


def switch_budgets(inference: Inference, observed: Observed, children: list[Manifest]) -> list[Action]:
    """Returns no steps if no budget is to go. They leave the new ones closed, until `children` are applied."""
    roles, kind = engine_budgets(inference), kinds.DISRUPTION_BUDGET
    wanted = [each["metadata"]["name"] for each in children if each["kind"] == kind.name]
    live = observed.optional_children.get(kind, ())
    if not (old := [each for each in live if each.name in roles and each.name not in wanted]):
        return []
    new = [name for name in wanted if name in roles]
    side = "shared" if len(new) == 1 else "own"

    def closed(name: str, operator: str) -> Apply:
        selector = meta.selector_of_roles(inference, roles[name])
        selector["matchExpressions"].append({"key": labels.BUDGET, "operator": operator, "values": [side]})
        spec = {"selector": selector, "maxUnavailable": 0}
        return Apply(meta.child(kind, inference, name, {labels.INSTANCE: inference.name}, spec=spec))

    pods = (pod for pod in observed.pods if not pod.is_router and not pod.is_terminating)
    return [
        *(closed(budget.name, "NotIn") for budget in old),
        *(closed(name, "In") for name in new),
        *(step for pod in pods for step in label(pod, labels.BUDGET, side)),
        *(Delete(kind, budget) for budget in old),
    ]
