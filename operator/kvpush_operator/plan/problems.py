"""Explains why a pod is not running, and what to do about it, from what Kubernetes reports.

It follows a pod's life and stops at the first stage that is stuck: the pod is refused, it cannot be scheduled, a
container cannot start, or a container keeps exiting. A single crash may heal by itself, so it is left to
`restart_history`.

A problem does more than fill the status: one that lasts can change a disruption budget. See `budgets`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from kvpush_common import labels
from kvpush_common.text import plain_text
from kvpush_connector.contract import ENDED_WITH_PEER, LaunchRefusal
from kvpush_operator.api.profiles import EFA_RESOURCE, GPU_RESOURCE
from kvpush_operator.plan.observed import Observed
from kvpush_operator.views.nodes import OUT_OF_SERVICE_TAINT
from kvpush_operator.views.pods import ContainerStatus, Pod

# A phrase in the scheduler's message, the reason to report, and the advice. The first row that matches is used. For
# each node, that message names only the first check that the node failed.
UNSCHEDULABLE = (
    ("persistentvolumeclaim", "MissingClaim", "Create the claim in this namespace, and see that it can be bound."),
    (
        "pod affinity rules",
        "NoRoomInZone",
        "Engines that pair must share a zone. Add a node there, or set placement.zone to a zone with room for all.",
    ),
    (
        f"insufficient {GPU_RESOURCE}",
        "InsufficientGPUs",
        "Add a node, or lower replicas or parallelism. If GPUs are free, run `kvpush doctor`.",
    ),
    (
        f"insufficient {EFA_RESOURCE}",
        "InsufficientEFAs",
        "The nodes need EFA interfaces, and the EFA device plugin must tolerate their taints: run `kvpush doctor`.",
    ),
    ("insufficient", "Unschedulable", "Make room on a node, or lower the role's resources."),
    (
        "node affinity/selector",
        "NoMatchingNode",
        "Add such a node, or correct hardware.profile, placement, or the pod template's nodeSelector and affinity.",
    ),
    ("", "Unschedulable", "Run `kvpush doctor -f` with this resource."),
)
PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
GPU_MEMORY = re.compile(r"out of memory|No available memory|Free memory on device|KV cache is needed", re.IGNORECASE)
LAUNCH_REFUSAL = re.compile(rf"^kvpush: ({'|'.join(LaunchRefusal)}): (.*)", re.MULTILINE)
# Transformers takes a folder that does not exist for the name of a hub repository, and complains about that name.
MISSING_MODEL = re.compile(r"(?:Repo id must be|Invalid repository ID or local directory)[^\n]*?'/kvpush/model([^']*)'")
NO_EXPERTS = re.compile(r"Non-MoE models do not support|Number of experts in the model must be greater than 0")
ERROR_LINE = re.compile(r"\b(\w*(?:Error|Exception|error): .*)")


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str
    role: str = ""
    revision: str = ""
    since: str = ""  # the timestamp from which its pod has been stuck
    pod_uid: str = ""  # empty if it is about no one pod

    def seconds_until_stuck(self, grace_seconds: int, now: str) -> float:
        """How much of the grace period is left. Until it is over, an autoscaler or a retry may cure the problem."""
        return seconds_left(grace_seconds, self.since or now, now)


def seconds_left(period_seconds: int, since: str, now: str) -> float:
    """How much is left of a period that began at the timestamp `since`. It is negative once the period is over."""
    return period_seconds - (datetime.fromisoformat(now) - datetime.fromisoformat(since)).total_seconds()


def find_problems(observed: Observed) -> list[Problem]:
    """Returns one problem for each pod that is stuck or missing, in a stable order so that the status is stable."""
    problems = list(_refused_pods(observed))
    # The pods of sets that gave way inherit the failing pod's clock, or a drain would have to wait all over again.
    gave_way = [each for each in observed.stateful_sets if each.gave_way_at and not each.has_served]
    earliest = min((each.failing_since for each in gave_way if each.failing_since), default=None)
    inherited = {(each.role, each.revision): each.failing_since or earliest for each in gave_way}
    pinned = {(each.role, each.revision): each.pins.zone for each in observed.stateful_sets}
    siblings = {pod.uid: engine.pods for engine in observed.engines for pod in engine.pods}
    for pod in sorted(observed.pods, key=lambda pod: pod.name):
        # A cut-off pod's status is stale.
        if pod.is_ready or pod.is_terminating or observed.reachability.is_cut_off(pod):
            continue
        if problem := _unscheduled(pod) or _unstarted(pod, observed):
            if problem.reason == LaunchRefusal.PODS_CANNOT_MEET and not all(map(_has_waited, siblings[pod.uid])):
                continue  # it was only waiting for a pod that had a problem of its own
            message = f"Pod {pod.name} {problem.message}"
            if pod.unschedulable_since and (zone := pinned.get((pod.role, pod.revision))):
                message += f" The resource stays in {zone}, where it has served, unless you set placement.zone."
            since = inherited.get((pod.role, pod.revision)) or pod.readiness_changed_at
            problems.append(Problem(problem.reason, message, pod.role, pod.revision, since, pod.uid))
    return problems


def _has_waited(pod: Pod) -> bool:
    """Whether its last run ended because it did not meet the other pods of its engine."""
    ends = (each.state.terminated or each.last_state.terminated for each in pod.status.container_statuses)
    return any(end and LaunchRefusal.PODS_CANNOT_MEET in end.message for end in ends)


def _refused_pods(observed: Observed) -> Iterator[Problem]:
    """Finds pods that the API server will not create. A Deployment has a condition for that, a StatefulSet an Event."""
    for engine_set in observed.engine_sets:
        stateful_set = observed.stateful_set(engine_set)
        if stateful_set and (event := observed.warnings.get(stateful_set.uid)):
            whole = sum(engine.is_whole for engine in observed.engines_in(engine_set))
            newest = max((pod.metadata.creation_timestamp for pod in observed.pods_in(engine_set)), default="")
            if whole - engine_set.stopping < engine_set.replicas and event.seen_at >= newest:
                since = max(event.metadata.creation_timestamp, newest)
                yield replace(_refused(event.message, engine_set.role), revision=engine_set.revision, since=since)
    for condition in observed.router.status.conditions if observed.router else ():
        if (condition.type, condition.status) == ("ReplicaFailure", "True"):
            yield replace(_refused(condition.message, labels.ROUTER_ROLE), since=condition.last_transition_time or "")


def _refused(message: str, role: str) -> Problem:
    said = f"A {role} pod cannot be created: {plain_text(message.rpartition(' failed error: ')[2])}"
    if "must specify" in message and "limits.cpu" in message:
        advice = "kvpush sets no CPU limit, so no size of quota helps. Remove limits.cpu from the ResourceQuota, or"
        return Problem(
            "QuotaExceeded", f"{said} {advice} set that limit on every container, in the pod templates.", role
        )
    if "less than or equal to cpu limit" in message:
        advice = "A LimitRange gives it a CPU limit below its request. Raise that default, or set resources.limits.cpu."
        return Problem("PodRefused", f"{said} {advice}", role)
    if "quota" in message:
        return Problem("QuotaExceeded", f"{said} Raise the namespace's ResourceQuota, or ask for less.", role)
    return Problem("PodRefused", f"{said} Supply what is missing, or change the pod template or the policy.", role)


def _unscheduled(pod: Pod) -> Problem | None:
    for condition in pod.status.conditions:
        # The operator's own gate is no problem, and the condition outlasts it for a moment.
        if condition.reason == "SchedulingGated" and any(
            gate.name != labels.GATE for gate in pod.spec.scheduling_gates
        ):
            advice = "Look at whatever set the gate, such as a quota queue: it starts when that lets it."
            return Problem("SchedulingGated", f"is held by a scheduling gate. {advice}")
        if condition.reason == "Unschedulable":
            verdict = re.split(r" (?:no new claims|preemption:)", condition.message)[0]
            _, reason, advice = next(row for row in UNSCHEDULABLE if row[0] in verdict.lower())
            if "node affinity/selector" in verdict and pod.spec.node_selector:
                wanted = ", ".join(f"{name}={value}" for name, value in pod.spec.node_selector.items())
                advice = f"It needs a node with {plain_text(wanted)} {advice}"
            return Problem(reason, f"cannot be scheduled: {plain_text(verdict)} {advice}")
    return None


def _unstarted(pod: Pod, observed: Observed) -> Problem | None:
    containers = pod.all_statuses
    for container in containers:
        if not container.ready and (problem := _cannot_start(container) or _crashed(container, pod)):
            return problem
    has_begun = any(container.state.waiting is None for container in containers)
    if not has_begun and (event := observed.warnings.get(pod.uid)):
        # A kubelet's first try at a mount often times out, so only a missing object counts.
        return _missing_object(event.message) if "not found" in event.message else None
    return None


def _cannot_start(container: ContainerStatus) -> Problem | None:
    waiting = container.state.waiting
    if waiting and waiting.reason in PULL_FAILURES:
        cause = plain_text(waiting.message.rpartition("ErrImagePull: ")[2])
        advice = "Check the image's name, and engine.imagePullSecrets."
        return Problem("ImagePullFailed", f"cannot pull {container.image}: {cause} {advice}")
    if waiting and waiting.reason == "CreateContainerConfigError":
        return _missing_object(waiting.message)
    return None


def _missing_object(message: str) -> Problem:
    said = f"cannot start: {plain_text(message)}"
    if "secret" in message.lower():
        return Problem("MissingSecret", f"{said} Create the Secret, with that key.")
    return Problem("ContainerConfigError", f"{said} Supply it, or correct the pod template.")


def _crashed(container: ContainerStatus, pod: Pod) -> Problem | None:
    ended = container.state.terminated or container.last_state.terminated
    if ended is None:
        return None
    output = ended.message
    if ended.reason == "OOMKilled":  # first, because a fabric check that is killed for memory also prints a refusal
        advice = "Raise the role's resources.limits.memory; /dev/shm counts towards it."
        return Problem("OutOfMemory", f"was killed for passing its memory limit. {advice}")
    if output.startswith(ENDED_WITH_PEER):
        return None  # if that pod has a problem, it shows it itself
    if refusal := LAUNCH_REFUSAL.search(output):
        return Problem(refusal[1], f"refused to start: {plain_text(refusal[2])}")
    error = last_error_in(output)
    if NO_EXPERTS.search(output):
        advice = "Remove parallelism.data and .expert, and use replicas for more engines."
        return Problem("NotMixtureOfExperts", f"cannot start, because the model has no experts to share. {advice}")
    if path := MISSING_MODEL.search(output):
        advice = "Correct the path in model.uri, or put the weights there."
        return Problem("ModelNotFound", f"finds no model at {plain_text(path[1] or '/')[:-1]} on its claim. {advice}")
    if GPU_MEMORY.search(error):
        advice = "Raise parallelism.tensor, lower --max-model-len, or adjust --gpu-memory-utilization."
        return Problem("OutOfMemory", f"ran out of GPU memory: {error} {advice}")
    crashes = container.restart_count + (container.state.running is None)
    if crashes < 2:
        return None
    logs = f"kubectl logs -n {pod.metadata.namespace} {pod.name} -c {container.name} --previous"
    return Problem("CrashLoop", f"keeps exiting, with status {ended.exit_code}. Last error: {error} See: {logs}")


def last_error_in(output: str) -> str:
    return plain_text((ERROR_LINE.findall(output) or output.strip().splitlines() or ["none was logged"])[-1])


def preflight_problems(observed: Observed) -> Iterator[Problem]:
    """These can heal with no edit, as when a Secret is made. So they only hold the revision up, and do not fail it."""
    for pod in sorted(observed.preflights, key=lambda pod: pod.name):
        if pod.is_terminating or pod.status.phase == "Failed":
            continue
        # Once its own checks have ended, only a sidecar can be left to wait for.
        of_containers = next(filter(None, map(_cannot_start, pod.status.container_statuses)), None)
        if problem := of_containers if pod.crashes else _unscheduled(pod) or _unstarted(pod, observed):
            message = f"Pod {pod.name} {problem.message} Or revert the last edit: no engine has been stopped."
            yield Problem(problem.reason, message, since=pod.metadata.creation_timestamp, pod_uid=pod.uid)


def unreachable_pods(observed: Observed, lost_seconds: int) -> Problem | None:
    """Names the nodes whose pods do not answer, or that Kubernetes has lost touch with."""
    reachability = observed.reachability
    pods = sorted(observed.pods, key=lambda pod: pod.name)
    cut_off = [pod for pod in pods if reachability.is_cut_off(pod) and not (pod.is_router and pod.is_terminating)]
    if silent := [pod for pod in cut_off if pod.uid not in reachability.serving]:
        advice = (
            f"They are replaced after {lost_seconds} s of silence. Once the node is surely off, taint it with"
            f" {OUT_OF_SERVICE_TAINT}, which frees their volumes and the KV blocks that wait for them."
        )
        return Problem("NodeUnreachable", f"Unreachable, and not serving: {_by_node(silent)} {advice}")
    if silent := [pod for pod in pods if pod.is_ready and pod.uid in reachability.silent]:
        advice = "Kubernetes has noticed nothing yet. Look at the node and the network."
        return Problem("PodUnreachable", f"No answer from {_by_node(silent)} {advice}")
    if cut_off:
        advice = "They still serve, and are left alone. Look at the kubelet, and at its path to the API server."
        return Problem("NodeUnreachable", f"Kubernetes has lost touch with {_by_node(cut_off)} {advice}")
    return None


def _by_node(pods: list[Pod]) -> str:
    nodes = sorted({pod.spec.node_name or "" for pod in pods})
    named = (f"node {node} ({', '.join(p.name for p in pods if p.spec.node_name == node)})" for node in nodes)
    return plain_text("; ".join(named))
