"""Chooses the failing pods that must give up their GPUs to an engine that is known to work.

In a stuck rollout, the broken revision's pods hold GPUs. An old engine that is evicted, or loses its node, may then
have nowhere to go. So those pods are deleted. Their StatefulSet makes them again, but the old engine is by then ahead
of them in the scheduler's queue.

Nothing reserves the GPUs, so a successor can still take them, and the old engine may fit nowhere at all. A successor is
therefore deleted in its turn, but only after it has been failing for `recovery.stuckPodSeconds` itself.
"""

from collections.abc import Collection
from dataclasses import replace

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec
from kvpush_operator.planning.engine_sets import EngineSet
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import Problem
from kvpush_operator.revisions import revision
from kvpush_operator.views.pods import Pod


def pods_that_give_way(spec: Spec, observed: Observed, problems: Collection[Problem], now: str) -> list[Pod]:
    def pods_of(sets: Collection[EngineSet]) -> list[Pod]:
        return [pod for each in sets for engine in observed.engines_in(each) for pod in engine.pods]

    # An engine of the current revision has a claim only in an outage. Otherwise it may just be one too many.
    current, is_outage = {revision(spec, role) for role in Role}, not observed.serving_engines
    served = [each for each in observed.engine_sets if each.has_served]
    claimants = pods_of([each for each in served if is_outage or each.revision not in current])
    waiting_since = [pod.metadata.creation_timestamp for pod in claimants if pod.waits_for_room]
    problem_of = {problem.pod_uid: problem for problem in problems}

    def must_go(pod: Pod) -> bool:
        if not (waiting_since and pod.spec.node_name and pod.uid in problem_of) or pod.is_loading:
            return False
        own = replace(problem_of[pod.uid], since=pod.unready_since)
        was_there_first = pod.metadata.creation_timestamp <= max(waiting_since)
        return was_there_first or own.seconds_until_stuck(spec.recovery.stuck_pod_seconds, now) <= 0

    return list(filter(must_go, pods_of([each for each in observed.engine_sets if not each.has_served])))
