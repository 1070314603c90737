"""Every engine's or router's pod that the operator itself removes is removed here, for one of three causes.

1. It is **lost** with its node. See `reachability`.
2. Its engine has only some of its nodes, and **gives them up** to another. See `gang_scheduling`.
3. Its engine needs a **repair** that only a restart gives. See `repairs`. This alone can wait, so it yields to the
   other two, to a rollout's step, and to the last such restart.

Any other pod is stopped by its StatefulSet or Deployment, whose counts `children` sets.
"""

from collections.abc import Iterator

from kvpush_operator.plan.actions import DeletePod, EvictOne, ForgetEviction, PostEvent, ReconcileAfter, Steps
from kvpush_operator.plan.inputs import Inputs
from kvpush_operator.plan.problems import seconds_left
from kvpush_operator.plan.repairs import CAUSES
from kvpush_operator.views.pods import Pod

EVICTION_RETRY_SECONDS = 10
LONGEST_RESTART_SECONDS = 1800  # for the last one to serve again. It may have been scaled away, or find no node


def urgent_removals(inputs: Inputs) -> list[Steps]:
    return [*_lost_pods(inputs), *_engines_that_give_up_nodes(inputs)]


def _lost_pods(inputs: Inputs) -> Iterator[Steps]:
    """A StatefulSet waits for a pod to be gone, so that is forced. A Deployment replaces one that is terminating.

    An engine that comes back is in no EndpointSlice, so no router uses it, and its kubelet then stops it.
    """

    def is_done(pod: Pod) -> bool:
        if pod.is_router:
            return pod.is_terminating or pod.uid in inputs.history.deleted
        return pod.awaits_only_finalizers or inputs.history.deleted.get(pod.uid, False)

    for pod in inputs.observed.pods:
        if pod.uid in inputs.observed.reachability.lost and not is_done(pod):
            why = (
                f"Removed pod {pod.name}, because its node {pod.spec.node_name} is unreachable and it does not answer."
            )
            yield Steps([DeletePod(pod, force=not pod.is_router), PostEvent("LostPodRemoved", why, is_warning=True)])


def _engines_that_give_up_nodes(inputs: Inputs) -> Iterator[Steps]:
    to_delete = inputs.gang.to_delete - inputs.history.deleted.keys()
    for engine in inputs.observed.engines:
        if pods := [pod for pod in engine.pods if pod.uid in to_delete and not pod.is_terminating]:
            why = f"Engine {engine.name} had only some of its nodes, and gave them to another that they complete."
            had_nodes = any(pod.spec.node_name for pod in pods)
            yield Steps([*map(DeletePod, pods), *([PostEvent("GaveUpNodes", why)] if had_nodes else [])])


def repair(inputs: Inputs) -> Steps:
    """An engine is evicted, so that it drains first, and so that its disruption budget keeps the model serving."""
    serving, history = inputs.observed.serving_engines, inputs.history
    candidates = [
        (engine, PostEvent(due.harm, f"Restarting {engine.name}, which {CAUSES[due.harm]}."))
        for engine in serving
        if (due := (inputs.due_restarts or {}).get(engine.run)) and due.may_restart
    ]
    last = history.evicted
    is_back = last is not None and any(each.name == last.name and each.uid != last.uid for each in serving)
    if not candidates:
        return Steps([ForgetEviction()] if is_back else [])
    if history.eviction_tried_at and not is_back:
        pause = LONGEST_RESTART_SECONDS if last else EVICTION_RETRY_SECONDS
        if (left := seconds_left(pause, history.eviction_tried_at, inputs.now)) > 0:
            return Steps([ReconcileAfter(left)])
    return Steps([ReconcileAfter(EVICTION_RETRY_SECONDS), EvictOne(candidates)])
