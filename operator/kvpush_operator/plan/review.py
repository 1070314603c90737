"""Judges the latest revision's checks, and stores the result. `trial` acts on it only once it is stored."""

from collections.abc import Iterator

from kvpush_common import kinds
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rollout import Check, Failure, Revision
from kvpush_operator.api.rules import flags_in
from kvpush_operator.api.status import Wakefulness
from kvpush_operator.engines import Engine
from kvpush_operator.plan.actions import Action, Patch, ReconcileAfter
from kvpush_operator.plan.adapters import lost_adapter
from kvpush_operator.plan.findings import ADAPTER_FAILED, PASSED, UNKNOWN, Verdict
from kvpush_operator.plan.preflight import judge_preflight
from kvpush_operator.plan.problems import seconds_left
from kvpush_operator.plan.restart_history import CRASHED, crashes_in, describe
from kvpush_operator.plan.revision_history import edit_of, has_same_model, stored_form, trimmed
from kvpush_operator.plan.trial import Trial
from kvpush_operator.views.base import Metadata, Object

CRASHES_TO_FAIL = 2  # one may be a node's fault, or a request's
ENGINES_FOR_A_CRASH = 8  # for each so many new engines, it takes one more
PRECISION_FLAGS = "--dtype --quantization --quantization-config -q --kv-cache-dtype --kv-cache-dtype-skip-layers"


def review(written: Inference, trial: Trial, now: str) -> Iterator[Action]:
    latest = _reviewed(trial, now) if trial.latest.created_at else trial.latest.model_copy(update={"created_at": now})
    if (revisions := trimmed([*trial.revisions[:-1], latest])) != list(trial.observed.revisions):
        resource = Object(Metadata(name=written.name, uid=written.uid or ""))
        stored = [each.model_dump(mode="json", exclude_defaults=True) for each in revisions]
        yield Patch(kinds.INFERENCE, resource, {"status": {"revisions": stored}}, "/status")
    if trial.check is Check.CANARY and (left := _canary_seconds_left(trial, now)) > 0:
        yield ReconcileAfter(left + 1)


def engines_to_compare(trial: Trial) -> tuple[Engine, Engine] | None:
    """Returns an old engine and a new one, of one role if possible. There are none if they need not answer alike."""
    new = trial.serving(trial.latest, trial.changed_roles)
    if not (new and trial.fallback and (before := trial.fallback_spec) and (old := trial.serving(trial.fallback))):
        return None
    pair = min(old, key=lambda each: each.role is not new[0].role), new[0]
    identities = (trial.observed.identities.get(each.run) for each in pair)
    weights = [identity.weights if identity else "" for identity in identities]
    precisions = [flags_in([*it.engine.args, *it.decode.args], PRECISION_FLAGS) for it in (before, trial.asked)]
    has_same_weights = weights[0] == weights[1] if all(weights) else has_same_model(before, trial.asked)
    return pair if has_same_weights and precisions[0] == precisions[1] else None


def _reviewed(trial: Trial, now: str) -> Revision:
    latest, spec = trial.latest, trial.asked
    if trial.is_held_back:
        return latest
    changes: dict[str, object] = {}
    if trial.observed.wakefulness(spec) is not Wakefulness.ASLEEP:  # for its counts and its adapters
        changes["spec"] = stored_form(spec)
    if trial.check is Check.CANARY and spec.rollout.canary and trial.share == spec.rollout.canary.percent:
        changes["canary_since"] = latest.canary_since or now
    crashes = _judge_crashes(trial, now)
    check = Check.CRASHES if crashes else trial.check
    verdict = crashes or (_judge(trial, check, now) if check else UNKNOWN)
    if check and verdict.has_passed is False:
        edit = edit_of(spec, verdict.reason)
        changes["failure"] = Failure(check=check, reason=verdict.reason, message=verdict.message, edit=edit)
    elif check and verdict.has_passed:
        changes |= {"passed": [*latest.passed, check], **({"failure": None} if check is Check.HANDOFF else {})}
    elif not trial.pending and _every_role_serves(trial):
        is_overruled = Check.HANDOFF in trial.skipped and Check.HANDOFF not in latest.passed
        has_older = any(each.engines for each in trial.observed.engine_sets if each.revision != latest.of(each.role))
        changes |= {"is_good": True, "is_complete": latest.is_complete or not has_older}
        changes["passed"] = [*latest.passed, *[Check.HANDOFF] * is_overruled]
    return latest.model_copy(update=changes)


def _every_role_serves(trial: Trial) -> bool:
    wanted = [role for role in Role if trial.asked.desired(role)]
    return bool(wanted) and all(trial.serving(trial.latest, [role]) for role in wanted)


def _judge(trial: Trial, check: Check, now: str) -> Verdict:
    """A comparison passes if there is no old engine to compare with. In an outage, the edit may be the cure."""
    latest, has_new = trial.latest, bool(trial.serving(trial.latest, trial.changed_roles))
    found = trial.observed.findings.verdicts.get((latest.number, check), UNKNOWN)
    match check:
        case Check.PREFLIGHT:
            return judge_preflight(trial)
        case Check.HANDOFF if conflict := trial.observed.conflict(latest.prefill, latest.decode):
            return Verdict(False, "IncompatibleEngines", conflict)
        case Check.ANSWERS if found.has_passed is None and has_new and not engines_to_compare(trial):
            return PASSED
        case Check.CANARY if found.has_passed is not False and trial.asked.rollout.paused:
            return UNKNOWN
        case Check.CANARY if found.has_passed is None and has_new and not _has_old_side(trial):
            return PASSED
        case Check.CANARY if found.has_passed and _canary_seconds_left(trial, now) > 0:
            return UNKNOWN
    return found


def _has_old_side(trial: Trial) -> bool:
    """Engines that are only starting count, as after a sleep."""
    return any(
        any(it.ready) or (it.replicas and not trial.problems_of(it.role, it.revision)) for it in trial.older_sets
    )


def _canary_seconds_left(trial: Trial, now: str) -> float:
    canary = trial.asked.rollout.canary
    return seconds_left(canary.seconds if canary else 0, trial.latest.canary_since or now, now)


def _judge_crashes(trial: Trial, now: str) -> Verdict | None:
    """Fails a revision whose engines keep crashing, cannot start in the room that was made, or lose an adapter."""
    latest, observed, spec = trial.latest, trial.observed, trial.asked
    if not trial.fallback or Check.CRASHES in trial.skipped:
        return None
    engines = [each for each in observed.engines if not any(pod.is_terminating for pod in each.pods)]
    new = [each for each in engines if each.role in trial.changed_roles and each.revision == latest.of(each.role)]
    problems = [each for role in trial.changed_roles for each in trial.problems_of(role, latest.of(role))]
    crashed = [each for each in engines if any(it.at >= (latest.created_at or now) for it in crashes_in(each.pods))]
    usual = sum(each not in new for each in crashed)
    crashes = sum(max(pod.crashes for pod in each.pods) for each in crashed if each in new)
    if crashes >= CRASHES_TO_FAIL + len(new) // ENGINES_FOR_A_CRASH + usual:
        if problems:
            return Verdict(False, problems[0].reason, problems[0].message)
        last = [describe(each) for engine in new for each in crashes_in(engine.pods)][:1]
        return Verdict(False, CRASHED, " ".join([f"Its engines have crashed {crashes} times.", *last]))
    for problem in () if latest.is_good else problems:
        has_made_room = trial.older_engines(role := Role(problem.role)) < spec.desired(role)
        is_stuck = problem.seconds_until_stuck(spec.recovery.stuck_pod_seconds, now) <= 0
        if has_made_room and is_stuck and problem.reason != "SchedulingGated":
            return Verdict(False, problem.reason, problem.message)
    return Verdict(False, ADAPTER_FAILED, lost) if (lost := lost_adapter(observed, new)) else None
