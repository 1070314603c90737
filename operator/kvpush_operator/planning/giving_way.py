"""Decides when a failing revision must give up its GPUs to an engine that is known to work.

In a stuck rollout, the broken revision's pods hold GPUs. An old engine that is evicted, or loses its node, may then
have nowhere to go. So the sets that have never served are scaled to zero until that engine has a node. Deleting only
the failing pod would not do: the scheduler retries new pods sooner than old ones, so its successor or a waiting pod of
the other role would take the GPUs every time.

The old engine may fit nowhere at all, so the sets come back after `HOLD_SECONDS` in any case. They give way again only
when a pod has been failing for `recovery.stuckPodSeconds`, or another engine starts to wait.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec
from kvpush_operator.planning.engine_sets import EngineSet
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import Problem
from kvpush_operator.revisions import revision
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet

HOLD_SECONDS = 60  # enough for pods to stop, and for the scheduler's longest back-off of 10 s


@dataclass(frozen=True)
class Hold:
    """The StatefulSets that must have no replicas for now."""

    held: list[StatefulSet] = field(default_factory=list)
    seconds_left: float = 0
    starts_now: bool = False
    failing_since: dict[str, str] = field(default_factory=dict)  # by name, for the sets whose pods have a problem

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

    def is_failing(pod: Pod) -> bool:
        return bool(pod.spec.node_name) and pod.uid in problem_of and not pod.is_loading

    def must_go(pod: Pod) -> bool:
        own = replace(problem_of[pod.uid], since=pod.unready_since)
        was_there_first = pod.metadata.creation_timestamp <= waiting_since
        return was_there_first or own.seconds_until_stuck(spec.recovery.stuck_pod_seconds, now) <= 0

    def has_nothing_to_lose(each: StatefulSet) -> bool:
        """A pod that is still starting may yet work, so its set is spared."""
        return all(pod.is_terminating or not pod.spec.node_name or is_failing(pod) for pod in _pods(observed, each))

    unproven = (observed.stateful_set(each) for each in observed.engine_sets if not each.has_served)
    sets = [each for each in unproven if each and has_nothing_to_lose(each)]
    failing = (pod for each in sets if each.spec.replicas for pod in _pods(observed, each) if is_failing(pod))
    if any(map(must_go, failing)):
        own = {each.name: [problem_of.get(pod.uid) for pod in _pods(observed, each)] for each in sets}
        since = {name: min(one.since for one in found if one) for name, found in own.items() if any(found)}
        return Hold(sets, HOLD_SECONDS, starts_now=True, failing_since=since)
    left = [(each, _seconds_left(each.gave_way_at, now)) for each in sets if each.gave_way_at]
    held = [(each, seconds) for each, seconds in left if seconds > 0]
    return Hold([each for each, _ in held], min((seconds for _, seconds in held), default=0))


def _waiting_since(spec: Spec, observed: Observed) -> str | None:
    """Returns when the newest pod was made that waits for room, and whose revision is known to work."""
    # An engine of the current revision has a claim only in an outage. Otherwise it may just be one too many.
    current, is_outage = {revision(spec, role) for role in Role}, not observed.serving_engines
    claimants = [
        each for each in observed.engine_sets if each.has_served and (is_outage or each.revision not in current)
    ]
    waiting = (pod for each in claimants for pod in _pods(observed, each) if pod.waits_for_room)
    return max((pod.metadata.creation_timestamp for pod in waiting), default=None)


def _pods(observed: Observed, owner: EngineSet | StatefulSet) -> list[Pod]:
    return [pod for engine in observed.engines_in(owner) for pod in engine.pods]


def _seconds_left(gave_way_at: str, now: str) -> float:
    return HOLD_SECONDS - (datetime.fromisoformat(now) - datetime.fromisoformat(gave_way_at)).total_seconds()
