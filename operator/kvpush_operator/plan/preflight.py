"""Runs the pods that try a new revision with no GPU, one for each role, and reads how they have ended."""

import re
from collections.abc import Iterator

import msgspec

from kvpush_common import kinds, labels
from kvpush_common.text import plain_text
from kvpush_connector.contract import PREFLIGHT_PASSED, Identity, LaunchRefusal, Role
from kvpush_connector.pair_rules import why_cannot_pair
from kvpush_operator.api.rollout import Check
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests.preflight import build_preflight_pod, preflight_label
from kvpush_operator.plan.actions import Action, CreatePod, Delete, ReconcileAfter
from kvpush_operator.plan.findings import PASSED, UNKNOWN, Verdict
from kvpush_operator.plan.inputs import Desired
from kvpush_operator.plan.problems import LAUNCH_REFUSAL, last_error_in, seconds_left
from kvpush_operator.plan.trial import Trial
from kvpush_operator.views.pods import Pod, Terminated

RETRY_SECONDS = 30  # from one pod to the next, if it was evicted or its node was lost
STOPPED = (0, 137, 143)  # exit statuses that are no verdict


def preflight_steps(desired: Desired, now: str) -> Iterator[Action]:
    """A pod that has failed stays while the revision is held back, for its log."""
    trial, latest = desired.trial, desired.trial.latest
    has_failed = bool(latest.failure and latest.failure.check is Check.PREFLIGHT)
    own = _pods_by_role(trial) if trial.check is Check.PREFLIGHT or has_failed else {}
    pods = (pod for pod in trial.observed.preflights if not pod.is_terminating)
    yield from (Delete(kinds.POD, pod) for pod in pods if pod not in own.values())
    accepted = {(each.role, each.revision) for each in trial.observed.stateful_sets}  # by the API server
    if has_failed or not latest.created_at or not {(role, latest.of(role)) for role in Role} <= accepted:
        return
    for role, pod in own.items():
        if pod is None:
            yield CreatePod(
                build_preflight_pod(desired.inference, role, latest.number, desired.installation, desired.pins)
            )
        elif _was_cut_short(pod):
            left = seconds_left(RETRY_SECONDS, pod.metadata.creation_timestamp, now)
            yield ReconcileAfter(left + 1) if left > 0 else Delete(kinds.POD, pod)


def judge_preflight(trial: Trial) -> Verdict:
    pods = _pods_by_role(trial)
    for role, pod in pods.items():
        if pod and (ended := _failure_of(pod)):
            return _explain(trial.asked, role, pod, ended)
    begun = (pod for pod in pods.values() if pod and _has_every_container_begun(pod))
    identities = list(filter(None, map(_identity_of, begun)))
    if len(identities) < len(pods):
        return UNKNOWN
    if len(identities) == len(Role) and (conflict := why_cannot_pair(*identities)):
        return Verdict(
            False, "IncompatibleEngines", f"spec.prefill and spec.decode cannot pair. {plain_text(conflict)}"
        )
    return PASSED


def _pods_by_role(trial: Trial) -> dict[Role, Pod | None]:
    spec = trial.asked
    found = {it.label(labels.PREFLIGHT): it for it in trial.observed.preflights if not it.is_terminating}
    roles = [role for role in Role if spec.role(role).replicas != 0 or spec.role(role).autoscaling] or list(Role)
    return {role: found.get(preflight_label(trial.latest.number, role)) for role in roles}


def _has_every_container_begun(pod: Pod) -> bool:
    """A sidecar whose image or Secret is missing would keep each new engine from becoming ready."""
    states = (each.state for each in pod.status.container_statuses if each is not pod.engine_container)
    return all(each.running or (each.terminated and each.terminated.finished_at) for each in states)


def _identity_of(pod: Pod) -> Identity | None:
    ended = pod.engine_container and pod.engine_container.state.terminated
    try:
        return msgspec.json.decode(ended.message.removeprefix(PREFLIGHT_PASSED), type=Identity) if ended else None
    except (msgspec.DecodeError, RecursionError):
        return None


def _failure_of(pod: Pod) -> Terminated | None:
    """A sidecar's end is no failure, and nor is an init container's while the pod runs on."""
    inits = pod.status.init_container_statuses if pod.status.phase == "Failed" and not _identity_of(pod) else ()
    ends = (each.state.terminated for each in (pod.engine_container, *inits) if each)
    return next((each for each in ends if each and (each.exit_code not in STOPPED or each.reason == "OOMKilled")), None)


def _was_cut_short(pod: Pod) -> bool:
    if _identity_of(pod):
        return pod.status.phase == "Failed" and not _has_every_container_begun(pod)
    return (pod.status.phase in ("Failed", "Succeeded") or bool(pod.crashes)) and not _failure_of(pod)


def _explain(spec: Spec, role: Role, pod: Pod, ended: Terminated) -> Verdict:
    if not (refusal := LAUNCH_REFUSAL.search(ended.message)):
        said = f"Pod {pod.name} ended with status {ended.exit_code}: {last_error_in(ended.message or ended.reason)}"
        logs = f"kubectl logs -n {pod.metadata.namespace} {pod.name} --all-containers"
        return Verdict(False, "PreflightFailed", f"{said} Check spec.engine.image. See: {logs}")
    if refusal[1] == LaunchRefusal.MODEL_NOT_FOUND:  # which names its fields itself
        return Verdict(False, refusal[1], plain_text(refusal[2]))
    if refusal[1] in (LaunchRefusal.UNSUPPORTED_VLLM, LaunchRefusal.FABRIC_UNAVAILABLE):
        return Verdict(False, refusal[1], f"Correct spec.engine.image: {plain_text(refusal[2])}")
    field = _flag_named_in(refusal[2], spec, role) or f"spec.engine.args, spec.{role}.args or spec.{role}.parallelism"
    return Verdict(False, refusal[1], f"Correct {field}. vLLM says: {plain_text(refusal[2])}")


def _flag_named_in(error: str, spec: Spec, role: Role) -> str | None:
    """vLLM names a flag as it was given, or as a field of its config."""
    words = re.findall(r"[a-z0-9]+(?:-[a-z0-9]+)*", error.replace("_", "-"))
    fields = {
        flag[1].replace("_", "-"): f"spec.{part}.args[{place}]"
        for part, args in (("engine", spec.engine.args), (role, spec.role(role).args))
        for place, item in enumerate(args)
        if (flag := re.match(r"--([-\w]+)", item))
    }
    return next((fields[word] for word in words if word in fields), None)
