"""Why a pod is not running, and what to do about it, from what Kubernetes says of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import LaunchRefusal
from kvpush_operator.api.profiles import EFA_RESOURCE, GPU_RESOURCE
from kvpush_operator.planning.observed import Observed, is_ready, label

MOST_QUOTED = 500

# The first that the scheduler's message holds. It names, for each node, only the first check that the node failed.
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
        "Add a node, or lower replicas or parallelism.tensor. If GPUs are free, run `kvpush doctor`.",
    ),
    (
        f"insufficient {EFA_RESOURCE}",
        "InsufficientEFAs",
        "The nodes need EFA interfaces, and the EFA device plugin must tolerate their taints: run `kvpush doctor`.",
    ),
    ("insufficient", "Unschedulable", "Make room on a node, or lower the role's resources."),
    ("node affinity/selector", "NoMatchingNode", "Add a node that fits hardware.profile and placement."),
    ("", "Unschedulable", "Run `kvpush doctor -f` with this resource."),
)
PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
GPU_MEMORY = re.compile(r"out of memory|No available memory|Free memory on device|KV cache is needed", re.IGNORECASE)
REFUSAL = re.compile(rf"^kvpush: ({'|'.join(LaunchRefusal)}): (.*)", re.MULTILINE)
ERROR_LINE = re.compile(r"\b(\w*(?:Error|Exception|error): .*)")


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str
    role: str = ""


def find_problems(observed: Observed) -> list[Problem]:
    """One for each pod that is stuck, or missing. The order is stable, and so the status is too."""
    problems = list(_refused_pods(observed))
    for pod in sorted(observed.pods, key=lambda pod: pod["metadata"]["name"]):
        is_awaited = not is_ready(pod) and "deletionTimestamp" not in pod["metadata"]
        if is_awaited and (problem := _unplaced(pod) or _unstarted(pod, observed)):
            message = f"Pod {pod['metadata']['name']} {problem.message}"
            problems.append(replace(problem, message=message, role=label(pod, labels.ROLE)))
    return problems


def _refused_pods(observed: Observed) -> Iterator[Problem]:
    """A Deployment has a condition for a pod that it may not create. A StatefulSet only posts an Event."""
    for group in observed.groups:
        stateful_set = observed.stateful_set(group)
        if stateful_set and (event := observed.warnings.get(stateful_set["metadata"]["uid"])):
            made = [pod["metadata"]["creationTimestamp"] for pod in observed.pods_of(stateful_set)]
            if len(made) - group.stopping < group.replicas and event.seen_at >= max(made, default=""):
                yield _refusal(event.message, group.role)
    for condition in (observed.router or {}).get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            yield _refusal(condition.get("message", ""), labels.ROUTER_ROLE)


def _refusal(message: str, role: str) -> Problem:
    said = f"A {role} pod cannot be created: {plain_text(message.rpartition(' failed error: ')[2])}"
    if "quota" in message:
        return Problem("QuotaExceeded", f"{said} Raise the namespace's ResourceQuota, or ask for less.", role)
    return Problem("PodRefused", f"{said} Supply what is missing, or change the pod template or the policy.", role)


def _unplaced(pod: Manifest) -> Problem | None:
    for condition in pod.get("status", {}).get("conditions", ()):
        if condition.get("reason") == "SchedulingGated":
            advice = "Look at whatever set the gate, such as a quota queue: it starts when that lets it."
            return Problem("SchedulingGated", f"is held by a scheduling gate. {advice}")
        if condition.get("reason") == "Unschedulable":
            verdict = re.split(r" (?:no new claims|preemption:)", condition.get("message", ""))[0]
            _, reason, advice = next(row for row in UNSCHEDULABLE if row[0] in verdict.lower())
            return Problem(reason, f"cannot be scheduled: {plain_text(verdict)} {advice}")
    return None


def _unstarted(pod: Manifest, observed: Observed) -> Problem | None:
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    for container in containers:
        if not container.get("ready") and (problem := _blocked(container) or _crashed(container, pod)):
            return problem
    has_begun = any("waiting" not in container.get("state", {}) for container in containers)
    if not has_begun and (event := observed.warnings.get(pod["metadata"]["uid"])):
        # A kubelet's first try at a mount often times out, so only a thing that is not there counts.
        return _missing(event.message) if "not found" in event.message else None
    return None


def _blocked(container: Manifest) -> Problem | None:
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason") in PULL_FAILURES:
        cause = plain_text(waiting.get("message", "").rpartition("ErrImagePull: ")[2])
        advice = "Check the image's name, and engine.imagePullSecrets."
        return Problem("ImagePullFailed", f"cannot pull {container['image']}: {cause} {advice}")
    if waiting.get("reason") == "CreateContainerConfigError":
        return _missing(waiting.get("message", ""))
    return None


def _missing(message: str) -> Problem:
    if "secret" in message.lower():
        return Problem("MissingSecret", f"cannot start: {plain_text(message)} Create the Secret, with that key.")
    return Problem(
        "ContainerConfigError", f"cannot start: {plain_text(message)} Supply it, or correct the pod template."
    )


def _crashed(container: Manifest, pod: Manifest) -> Problem | None:
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    output = ended.get("message", "")
    if ended.get("reason") == "OOMKilled":  # first, since the fabric check fails too if it is the one that is killed
        advice = "Raise the role's resources.limits.memory; /dev/shm counts towards it."
        return Problem("OutOfMemory", f"was killed for passing its memory limit. {advice}")
    if refusal := REFUSAL.search(output):
        return Problem(refusal[1], f"refused to start: {plain_text(refusal[2])}")
    error = plain_text((ERROR_LINE.findall(output) or output.strip().splitlines() or ["none was logged"])[-1])
    if GPU_MEMORY.search(error):
        advice = "Raise parallelism.tensor, lower --max-model-len, or adjust --gpu-memory-utilization."
        return Problem("OutOfMemory", f"ran out of GPU memory: {error} {advice}")
    if container.get("restartCount", 0) + ("running" not in state) < 2:
        return None  # one crash heals itself
    logs = f"kubectl logs -n {pod['metadata']['namespace']} {pod['metadata']['name']} -c {container['name']} --previous"
    return Problem("CrashLoop", f"keeps exiting, with status {ended.get('exitCode')}. Last error: {error} See: {logs}")


def plain_text(text: str) -> str:
    """Another program's words, as one sentence of plain characters."""
    plain = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if len(plain) > MOST_QUOTED:
        return plain[:MOST_QUOTED].rsplit(" ", 1)[0] + " […]"
    return plain.rstrip(".,") + "."
