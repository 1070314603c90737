"""Chooses the failing pods that must give up their GPUs to an engine that is known to work.

In a stuck rollout, the broken revision's pods hold GPUs. An old engine that is evicted, or loses its node, may then
have nowhere to go. So those pods are deleted. Their StatefulSet makes them again, but the old engine is by then ahead
of them in the scheduler's queue.

A pod that was made after the engine began to wait has had its turn behind it, and is deleted only once it is stuck. So
an engine that fits nowhere does not cause a loop of deletions.
"""

from collections.abc import Collection

from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import Problem
from kvpush_operator.views.pods import Pod


def pods_that_give_way(observed: Observed, problems: Collection[Problem], stuck: Collection[Problem]) -> list[Pod]:
    def pods_of(has_served: bool) -> list[Pod]:
        sets = (each for each in observed.engine_sets if each.has_served == has_served)
        return [pod for each in sets for engine in observed.engines_in(each) for pod in engine.pods]

    waiting_since = [pod.metadata.creation_timestamp for pod in pods_of(has_served=True) if pod.waits_for_room]
    if not waiting_since:
        return []
    failing, stuck_uids = ({problem.pod_uid for problem in each} for each in (problems, stuck))
    return [
        pod
        for pod in pods_of(has_served=False)
        if pod.spec.node_name and pod.uid in failing
        if pod.metadata.creation_timestamp <= max(waiting_since) or pod.uid in stuck_uids
    ]
