"""Keeps the status's record of crashes and restarts. Kubernetes remembers only the last, and only while a pod lasts."""

import signal
from collections.abc import Iterable, Iterator

from kvpush_common import labels
from kvpush_common.text import plain_text
from kvpush_connector.contract import ENDED_WITH_PEER
from kvpush_operator.api.status import Restart, RestartsStatus
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import ERROR_LINE, LAUNCH_REFUSAL, Problem, seconds_left
from kvpush_operator.plan.repairs import CAUSES
from kvpush_operator.views.pods import Pod, Terminated

CRASHED, NODE_LOST = "Crashed", "NodeLost"
MOST_KEPT = 16
RECENT_SECONDS = 3600
# Reasons of a pod's condition DisruptionTarget.
FORCED_OUT = ("TerminationByKubelet", "PreemptionByScheduler", "DeletionByTaintManager", "DeletionByPodGC")


def record_restarts(before: RestartsStatus | None, observed: Observed) -> RestartsStatus | None:
    known = before.latest if before else []
    # What has dropped off a full list must not be counted again.
    horizon = min(each.at for each in known) if len(known) >= MOST_KEPT else ""
    seen = {(each.pod, each.at) for each in known}
    found = {(each.pod, each.at): each for pod in observed.pods for each in _restarts_of(pod)}
    for pod, node, at in observed.reachability.were_lost:
        found[pod, at] = Restart(pod=pod, at=at, reason=NODE_LOST, cause=f"was lost with node {node}.")
    if not (new := [each for name, each in found.items() if name not in seen and each.at > horizon]):
        return before
    latest = sorted([*known, *new], key=lambda each: (each.at, each.pod), reverse=True)[:MOST_KEPT]
    return RestartsStatus(count=(before.count if before else 0) + len(new), latest=latest)


def recent(restarts: RestartsStatus | None, now: str) -> list[Restart]:
    return [each for each in restarts.latest if seconds_left(RECENT_SECONDS, each.at, now) > 0] if restarts else []


def describe(restart: Restart) -> str:
    return f"At {restart.at}, pod {restart.pod} {restart.cause}"


def ongoing_crash(observed: Observed) -> Problem | None:
    """Finds a pod that has crashed, and has not been ready since. A second crash is one of `problems`."""
    for pod in sorted(observed.pods, key=lambda pod: pod.name):
        containers = pod.all_statuses
        is_down = any(not each.ready and not each.started for each in containers)
        if is_down and (crashes := crashes_in([pod])):
            logs = f"kubectl logs -n {pod.metadata.namespace} {pod.name} --previous"
            return Problem(CRASHED, f"{describe(crashes[0])} It is starting again. See: {logs}")
    return None


def crashes_in(pods: Iterable[Pod]) -> list[Restart]:
    """Each pod shows only its latest."""
    return [each for pod in pods for each in _restarts_of(pod) if each.reason == CRASHED]


def _restarts_of(pod: Pod) -> Iterator[Restart]:
    for condition in pod.status.conditions:
        if (condition.type, condition.status) == ("DisruptionTarget", "True") and (
            at := condition.last_transition_time
        ):
            if (due := pod.annotation(labels.RESTART_DUE_ANNOTATION)) in CAUSES:
                yield Restart(pod=pod.name, at=at, reason=due, cause=f"was restarted, because it {CAUSES[due]}.")
            elif condition.reason in FORCED_OUT:
                yield Restart(
                    pod=pod.name, at=at, reason="Evicted", cause=f"was evicted: {plain_text(condition.message)}"
                )
            return
    if pod.is_terminating:
        return
    ends = [state.terminated for each in pod.status.container_statuses for state in (each.state, each.last_state)]
    inits = [state.terminated for each in pod.status.init_container_statuses for state in (each.state, each.last_state)]
    for ended in (*ends, *(each for each in inits if each and each.exit_code)):
        if ended and ended.finished_at and (cause := _cause(ended)):
            yield Restart(pod=pod.name, at=ended.finished_at, reason=CRASHED, cause=cause)


def _cause(ended: Terminated) -> str | None:
    """Returns None if it only followed another pod of its engine, which was stopped or has a crash of its own."""
    status = ended.exit_code or 0
    if ended.reason == "OOMKilled":
        return "was killed for passing its memory limit."
    if ended.message.startswith(ENDED_WITH_PEER):
        silence = ended.message.removeprefix(ENDED_WITH_PEER)
        return f"ended with pod {plain_text(silence)}" if "was silent" in silence else None
    if status - 128 in set(signal.Signals):  # its message is then only the end of its log
        return f"was ended by {signal.Signals(status - 128).name}."
    if refusal := LAUNCH_REFUSAL.search(ended.message):
        return f"refused to start: {plain_text(refusal[2])}"
    if errors := ERROR_LINE.findall(ended.message):
        return f"ended with status {status}: {plain_text(errors[-1])}"
    return f"ended with status {status}, and named no error. It may have failed its liveness probe, or lost a process."
