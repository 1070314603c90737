"""Decides how many pods must stay during a node drain, where the usual budgets would be wrong.

The usual budget lets a drain evict a few of the pods that exist. That count is misleading in the middle of a rollout,
and it holds a drain for ever behind a pod that will never start. So three cases name a least number instead:

- During a rollout, the spec's replicas are what counts.
- A revision that is stuck and has no ready engine is left out of that count. The revisions that serve keep their usual
  protection.
- If every revision that serves has a stuck pod of its own, as when there is no room elsewhere, the budget is lifted.

A pod is stuck only after `recovery.stuckPodSeconds`. In every case, one engine stays.

All of that counts engines. `in_pods` then turns it into the pods that Kubernetes counts.
"""

from collections.abc import Collection, Mapping

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_operator.api.rollout_limits import BOTH_ROLES, may_evict
from kvpush_operator.api.spec import Spec
from kvpush_operator.plan.engine_sets import EngineSet
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import Problem
from kvpush_operator.revisions import is_outdated


def must_stay(spec: Spec, sets: Collection[EngineSet], stuck: Collection[Problem]) -> dict[str, int]:
    """Returns the least number of ready engines or routers, by the name of each budget that is not the usual one."""
    stuck_revisions = {(problem.role, problem.revision) for problem in stuck}
    least: dict[str, int] = {}
    if spec.router.replicas > 1 and any(role == labels.ROUTER_ROLE for role, _ in stuck_revisions):
        least[labels.ROUTER_ROLE] = 1

    def is_stuck(each: EngineSet) -> bool:
        return (each.role, each.revision) in stuck_revisions

    live = [each for each in sets if each.engines]
    is_rolling = any(is_outdated(spec, each) for each in live)

    def count(role: Role) -> int:
        own = [each for each in live if each.role is role]
        working = [each for each in own if any(each.ready) or not is_stuck(each)]
        return spec.desired(role) if working == own else min(spec.desired(role), sum(each.replicas for each in working))

    counted = {role: count(role) for role in Role}
    # With one engine in each role, either may go while the other serves alone. A rollout that is stuck may leave that.
    may_serve_alone = spec.router.fallback_policy == "Local" or all(spec.desired(role) <= 1 for role in Role)
    if max(counted.values()) <= 1 and may_serve_alone:
        is_unusual = is_rolling or any(map(is_stuck, live))
        return least | ({BOTH_ROLES: 1} if is_unusual and sum(map(spec.desired, Role)) > 1 else {})
    for role in Role:
        serving = [each for each in live if each.role is role and any(each.ready)]
        is_alone = not any(any(each.ready) for each in live if each.role is not role)
        if spec.desired(role) <= 1:
            if serving and is_alone:
                least[role] = 1
        elif serving and all(map(is_stuck, serving)):
            least[role] = 1
        elif is_rolling or sum(each.replicas for each in live if each.role is role) < spec.desired(role):
            least[role] = max(1, counted[role] - may_evict(spec, role))
    return least


def in_pods(least: Mapping[str, int], observed: Observed) -> dict[str, int]:
    """Each eviction may stop another engine, so only as many pods may go as there are engines to spare.

    All the other ready pods must stay. That includes those of an engine which has just lost a pod, and will soon be
    unready.
    """

    def others(budget: str) -> int:
        engines = [each for each in observed.engines if each.shape.pods > 1 and budget in (each.role, BOTH_ROLES)]
        ready = [[pod.is_ready for pod in each.pods] for each in engines]
        return sum(sum(pods) - (each.is_whole and all(pods)) for each, pods in zip(engines, ready, strict=True))

    return {budget: count + others(budget) for budget, count in least.items()}
