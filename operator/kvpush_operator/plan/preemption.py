"""Decides when a failing revision must give up its GPUs to an engine that is known to work.

In a stuck rollout, the broken revision's pods hold GPUs. An old engine that is evicted, or loses its node, may then
have nowhere to go. So the sets that have never served are scaled to zero until that engine has a node. Deleting only
the failing pod would not do: the scheduler retries new pods sooner than old ones, so its successor or a waiting pod of
the other role would take the GPUs every time.

The old engine may fit nowhere at all, so the sets come back after `HOLD_SECONDS` in any case. They give way again only
when a pod has been failing for `recovery.stuckPodSeconds`, or another engine starts to wait.

A set at zero would look to the rollout like one that needs more room. So a set that failed and gave way stops no more
old engines, until it has served.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec
from kvpush_operator.plan.engine_sets import EngineSet, Goal
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import Problem, seconds_left
from kvpush_operator.revisions import is_outdated
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet

HOLD_SECONDS = 60  # enough for pods to stop, and for the scheduler's longest back-off of 10 s


@dataclass(frozen=True)
class Hold:
    """The StatefulSets that must have no replicas for now."""

    held: list[StatefulSet] = field(default_factory=list)
    seconds_left: float = 0
    cause: str = ""  # the failing pod's reason, if the hold starts now
    failing_since: dict[str, str] = field(default_factory=dict)  # by name, for the sets that have a failing pod

    def applied_to(self, sets: Iterable[EngineSet]) -> list[EngineSet]:
        held = {(each.role, each.revision) for each in self.held}
        return [
            replace(each, ready=(), stopping=each.engines) if (each.role, each.revision) in held else each
            for each in sets
        ]


def hold_for_old_engines(spec: Spec, observed: Observed, problems: Collection[Problem], now: str) -> Hold:
    if not (waiting_since := _waiting_since(spec, observed)):
        return Hold()
    problem_of = {problem.pod_uid: problem for problem in problems}
    troubled = (each for each in observed.engines if any(pod.uid in problem_of for pod in each.pods))
    held_up = {pod.uid for engine in troubled for pod in engine.pods}  # a pod can work only if all of its engine does

    def fails(pod: Pod) -> bool:
        return bool(pod.spec.node_name) and pod.uid in problem_of

    def is_stuck(pod: Pod) -> bool:
        """Goes by the pod's own clock, since its problem may have inherited an earlier one."""
        return seconds_left(spec.recovery.stuck_pod_seconds, pod.readiness_changed_at or now, now) <= 0

    def may_yet_work(pod: Pod) -> bool:
        """Whether it is starting for the first time, or again within its grace period. Its set is then spared."""
        if fails(pod):
            return pod.is_loading and not is_stuck(pod)
        return bool(pod.spec.node_name) and not pod.is_terminating and pod.uid not in held_up

    def must_go(pod: Pod) -> bool:
        return not pod.is_loading and (pod.metadata.creation_timestamp <= waiting_since or is_stuck(pod))

    unproven = (observed.stateful_set(each) for each in observed.engine_sets if not each.has_served)
    sets = [each for each in unproven if each and not any(map(may_yet_work, observed.pods_in(each)))]
    failing = {each.name: list(filter(fails, observed.pods_in(each))) for each in sets if each.spec.replicas}
    if first := next((pod for pods in failing.values() for pod in pods if must_go(pod)), None):
        since = {name: min(problem_of[pod.uid].since for pod in pods) for name, pods in failing.items() if pods}
        return Hold(sets, HOLD_SECONDS, problem_of[first.uid].reason, since)
    left = [(each, seconds_left(HOLD_SECONDS, each.gave_way_at, now)) for each in sets if each.gave_way_at]
    held = [(each, seconds) for each, seconds in left if seconds > 0]
    return Hold([each for each, _ in held], min((seconds for _, seconds in held), default=0))


def sparing_old_engines(goals: Mapping[Role, Goal], observed: Observed) -> dict[Role, Goal]:
    """Treats a revision that failed and gave way as one that fits no node, since no old engine is stopped for those."""
    failed = {(each.role, each.revision) for each in observed.stateful_sets if each.failing_since}
    return {
        role: replace(goal, fits=False) if (role, goal.revision) in failed else goal for role, goal in goals.items()
    }


def _waiting_since(spec: Spec, observed: Observed) -> str | None:
    """Returns when the newest pod was made that waits for room, and whose revision is known to work."""
    # An engine of the current revision has a claim only in an outage. Otherwise it may just be one too many.
    is_outage = not observed.serving_engines
    claimants = [each for each in observed.engine_sets if each.has_served and (is_outage or is_outdated(spec, each))]
    waiting = (pod for each in claimants for pod in observed.pods_in(each) if pod.waits_for_room)
    return max((pod.metadata.creation_timestamp for pod in waiting), default=None)
