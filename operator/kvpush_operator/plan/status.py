"""Builds a resource's status from what is observed.

It always has four conditions. `Ready` says whether requests are served, and `Progressing` whether pods have yet to
match the spec. `Degraded` names the one problem that most needs attention. `TransferHealthy` repeats the plan's health.
`Reconciling` and `Stalled` are what Flux and kstatus read, and are present only while they are true.

The same observations always give the same status, so an idle resource causes no writes.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kvpush_common import labels
from kvpush_common.plan import BROKEN_STATES, PairState, Plan
from kvpush_common.text import plain_text
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.status import Condition, ModelStatus, Notice, PairingStatus, Restart, RoleStatus, Status
from kvpush_operator.plan.actions import PostEvent
from kvpush_operator.plan.adapters import adapter_statuses
from kvpush_operator.plan.findings import ADAPTER_FAILED, WRONG_ANSWERS
from kvpush_operator.plan.notices import OUT_OF_DATE, find_notices
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.pins import choose_pins
from kvpush_operator.plan.problems import Problem, preflight_problems, unreachable_pods
from kvpush_operator.plan.progress import ROLLING, counts_of, failed_check, progress, rollout_status, starting_pods
from kvpush_operator.plan.readiness import (
    STOPPED_ON_PURPOSE,
    look_at_pods,
    readiness,
    refusal_of_all_routers,
    refusing_router,
)
from kvpush_operator.plan.repairs import CAUSES
from kvpush_operator.plan.restart_history import CRASHED, NODE_LOST, describe, ongoing_crash, recent, record_restarts
from kvpush_operator.plan.slow_engines import explains_slow_pairs, slow_engines
from kvpush_operator.plan.standing import Standing
from kvpush_operator.plan.trial import Trial
from kvpush_operator.revisions import is_outdated, pairing_key, revision

MAX_MESSAGE = 2000
STATUSES: dict[bool | None, Literal["True", "False", "Unknown"]] = {True: "True", False: "False", None: "Unknown"}


@dataclass(frozen=True)
class StatusContext:
    """What a new status needs besides the observations."""

    previous: Status
    generation: int
    now: str
    image: str = ""  # the operator's own, like the next
    lease: str | None = None

    def condition(self, type: str, holds: bool | None, reason: str, message: str) -> Condition:
        """Makes a condition. It keeps its transition time unless its status has changed."""
        status = STATUSES[holds]
        before = self.previous.condition(type)
        unchanged = before and before.status == status
        return Condition(
            type=type,
            status=status,
            reason=reason,
            message=message[:MAX_MESSAGE],
            observed_generation=self.generation,
            last_transition_time=before.last_transition_time if before and unchanged else self.now,
        )


def invalid_status(context: StatusContext, observed: Observed, message: str) -> Status:
    """Returns the status of a resource whose spec is invalid. Its pods are left alone, so it may still be Ready."""
    serving = bool(observed.serving_routers and observed.serving_engines and not refusal_of_all_routers(observed))
    advice = f"{message}. Nothing was changed: correct the resource."
    conditions = [
        context.condition("Ready", serving, "InvalidSpec", "The last valid spec is serving." if serving else advice),
        context.condition("Progressing", False, "InvalidSpec", advice),
        context.condition("Degraded", True, "InvalidSpec", advice),
        _transfer_healthy(context, observed),
        context.condition("Stalled", True, "InvalidSpec", advice),
    ]
    changes = {"observed_generation": context.generation, "conditions": conditions, "operator_lease": context.lease}
    restarts = record_restarts(context.previous.restarts, observed)
    return context.previous.model_copy(update=changes | {"restarts": restarts})


def build_status(
    context: StatusContext,
    asked: Inference,
    observed: Observed,
    problem: Problem | None,
    mistakes: Sequence[str] = (),
) -> Status:
    """`problem` is what stopped the reconcile, if anything did. It is reported ahead of any other."""
    trial = Trial(asked.spec, observed)
    inference, failed = replace(asked, spec=trial.spec), failed_check(trial)
    held_back = failed if trial.is_held_back else None
    roles = {role: _role_status(trial, asked.name, role) for role in Role}
    adapters = adapter_statuses(inference.spec, observed)
    conflict = observed.conflict(*(revision(inference.spec, role) for role in (Role.PREFILL, Role.DECODE)))
    key, pins = pairing_key(inference.spec), choose_pins(inference.spec, observed, context.previous)
    mixed_weights = _mixed_weights(observed, key)
    incompatible = mixed_weights or Problem("IncompatibleEngines", plain_text(conflict or ""))
    pairing_fault = incompatible if conflict else _in_different_zones(observed, key) or _never_worked(observed.plan)
    pairing_fault = pairing_fault or (None if held_back else failed)
    was_ready = context.previous.condition("Ready")  # the first release kept no `has_served`
    has_served = bool(
        context.previous.has_served
        or (was_ready and was_ready.status == "True" and was_ready.reason not in STOPPED_ON_PURPOSE)
    )
    ready = readiness(inference, observed, counts_of(roles), has_served, pairing_fault, trial.unverified)
    has_served = (ready.holds or has_served) and ready.reason not in STOPPED_ON_PURPOSE
    change = progress(trial, roles, adapters)
    progressing = context.condition("Progressing", *change)
    is_pairing_hopeless = (conflict and not mixed_weights) or (failed and failed.reason == WRONG_ANSWERS)
    needs_an_edit = problem or (pairing_fault if is_pairing_hopeless else None)
    # A rollout's last step has no old engine left, and a new one that has yet to serve.
    is_changing = change.reason in (*ROLLING, "Verifying") or any(
        each.replicas and not each.has_served for each in observed.engine_sets
    )
    # What is wrong with a revision that is held back is known. Any other problem is news, and so comes first.
    others = [each for each in trial.problems if not (held_back and _is_of_latest(trial, each))]
    of_pods = _worst(inference, observed, [*others, *preflight_problems(observed)])
    problem = (
        needs_an_edit
        or unreachable_pods(observed, inference.spec.recovery.lost_node_seconds)
        or of_pods
        or held_back
        or ongoing_crash(observed)
        or mixed_weights
        or pairing_fault
        or _service_problem(inference, observed, ready, has_served, is_changing)
        or next((Problem(ADAPTER_FAILED, f"Adapter {it.name}: {it.problem}") for it in adapters if it.problem), None)
    )
    is_stuck = of_pods and of_pods.seconds_until_stuck(inference.spec.recovery.stuck_pod_seconds, context.now) <= 0
    stalled_by = (
        needs_an_edit
        or held_back
        or (of_pods if of_pods and is_stuck and of_pods.reason != "SchedulingGated" else None)
    )
    restarts, model = record_restarts(context.previous.restarts, observed), inference.spec.model
    replaced = context.previous.model if change.reason in ROLLING else None  # the edit may yet be reverted
    notices = list(find_notices(inference.spec, observed, context.image, mistakes, context.previous.measured))
    degraded = problem or Problem("AsExpected", _all_is_well(recent(restarts, context.now), notices))
    return Status(
        observed_generation=context.generation,
        conditions=[
            context.condition("Ready", *ready),
            progressing,
            context.condition("Degraded", bool(problem), degraded.reason, degraded.message),
            _transfer_healthy(context, observed, pairing_fault if conflict and not ready.holds else None),
            *_for_kstatus(context, progressing, stalled_by),
        ],
        has_served=has_served or None,
        prefill=roles[Role.PREFILL],
        decode=roles[Role.DECODE],
        endpoint=f"{'https' if inference.spec.router.tls_secret_ref else 'http'}://{inference.name}.{inference.namespace}.svc:{inference.spec.router.service.port}",
        zone=",".join(sorted(observed.zones(key))) or pins.zone,
        pairing_key=pairing_key(asked.spec),
        pairing=_pairing_status(observed.plan) if observed.plan else None,
        restarts=restarts,
        notices=notices or None,
        model=ModelStatus(uri=model.uri, revision=model.revision, commit=pins.commit) if pins.commit else replaced,
        rollout=rollout_status(trial),
        starting=starting_pods(observed) or None,
        adapters=adapters or None,
        operator_lease=context.lease,
    )


def _is_of_latest(trial: Trial, problem: Problem) -> bool:
    return any((problem.role, problem.revision) == (role, trial.latest.of(role)) for role in trial.changed_roles)


def _all_is_well(restarts: list[Restart], notices: list[Notice]) -> str:
    if not (restarts or notices):
        return "Nothing needs attention."
    lately = [f"Restarts in the last hour: {len(restarts)}. {describe(restarts[0])}"] if restarts else []
    reasons = ", ".join(dict.fromkeys(each.reason for each in notices))
    return " ".join(["Nothing is broken now.", *lately, *([f"See the notices: {reasons}."] if notices else [])])


def changes_to_announce(before: Status, after: Status, now: str) -> Iterator[PostEvent]:
    """Yields what is worth an Event: each new problem, crash and notice, and a rollout's start and end."""
    known = before.restarts.latest if before.restarts else []
    for restart in recent(after.restarts, now):
        if restart not in known and restart.reason not in (*CAUSES, NODE_LOST):  # which have Events of their own
            yield PostEvent(restart.reason, describe(restart), is_warning=True)
    for notice in after.notices or ():
        if notice not in (before.notices or ()) and notice.reason != "RestartDue":
            yield PostEvent(notice.reason, notice.message, is_warning=notice.reason != OUT_OF_DATE)

    def reasons(type: str) -> tuple[str, ...]:
        return tuple(condition.reason if (condition := status.condition(type)) else "" for status in (before, after))

    old, new = reasons("Degraded")
    if new not in (old, CRASHED) and after.holds("Degraded") and (degraded := after.condition("Degraded")):
        yield PostEvent(new, degraded.message, is_warning=True)
    old, new = reasons("Progressing")
    if old != new and new in (*ROLLING, "UpToDate") and (progressing := after.condition("Progressing")):
        yield PostEvent(new, progressing.message, is_warning=False)


def _service_problem(
    inference: Inference, observed: Observed, ready: Standing, has_served: bool, is_changing: bool
) -> Problem | None:
    """Reports an outage, or service that is worse than the spec asks for, where no pod shows the cause."""
    nodes = ", ".join(sorted(observed.reachability.unreachable_nodes))
    after = f"Pods were lost with node {plain_text(nodes)} " if nodes else ""
    if not ready.holds:
        return Problem("NotServing", f"Requests fail. {after}{ready.message}") if has_served else None
    if ready.reason == "ServingUnsplit" and not is_changing:
        return Problem("RoleUnavailable", f"{after}{ready.message} {look_at_pods(inference)}")
    return refusing_router(observed)


def _for_kstatus(context: StatusContext, progressing: Condition, stalled_by: Problem | None) -> list[Condition]:
    if stalled_by:
        return [context.condition("Stalled", True, stalled_by.reason, stalled_by.message)]
    if progressing.status == "True":
        return [context.condition("Reconciling", True, progressing.reason, progressing.message)]
    return []


def _worst(inference: Inference, observed: Observed, problems: list[Problem]) -> Problem | None:
    """Returns the first problem, with a count of the others. A scheduling gate is only a wait, so it comes last."""
    if not problems:
        return None
    first = min(problems, key=lambda problem: problem.reason == "SchedulingGated")
    others = f" Other pods with a problem: {len(problems) - 1}." if problems[1:] else ""
    own = [each for each in observed.engine_sets if each.role == first.role and each.replicas]
    is_edit_at_fault = any(each.revision == first.revision and not each.has_served for each in own)
    others_serve = any(is_outdated(inference.spec, each) and any(each.ready) for each in observed.engine_sets)
    revert = " Or revert the last edit: the older engines serve on." if is_edit_at_fault and others_serve else ""
    return replace(first, message=first.message + revert + others)


def _mixed_weights(observed: Observed, key: str) -> Problem | None:
    """Reports engines of one pairing key whose weights differ. Routers keep them apart, and each kind serves on."""
    engines = observed.identified(key)
    for engine, identity in engines[1:]:
        first, theirs = engines[0]
        if identity.has_other_weights_than(theirs):
            advice = "The files have changed. Change model.revision, which rolls every engine."
            if identity.commit != theirs.commit:
                advice = "kvpush restarts those that do not have status.model.commit."
            return Problem("MixedWeights", f"{first.name} and {engine.name} have loaded different weights. {advice}")
    return None


def _in_different_zones(observed: Observed, key: str) -> Problem | None:
    engines = [each for each in observed.serving_engines if each.pods[0].pairing_key == key]
    prefills, decodes = ({each.zone for each in engines if each.role is role} for role in Role)
    if not prefills or not decodes or None in prefills | decodes or prefills & decodes:
        return None
    return Problem(
        "NoWorkingPair", "Prefill and decode run in different zones, so they cannot pair. Set placement.zone."
    )


def _never_worked(plan: Plan | None) -> Problem | None:
    """Reports that every pair is failing, and that none has ever been measured.

    This catches what the engines' identities do not show, such as a blocked fabric or a cache layout that is new to us.
    """
    pairs = list(plan.pairs().values()) if plan else []
    if not pairs or any(pair.state not in BROKEN_STATES or pair.seconds_per_token is not None for pair in pairs):
        return None
    advice = (
        "Look in a prefill engine's log for the cause. Check that the nodes' security group allows all traffic to and"
        " from itself, and that prefill.args and decode.args do not shape the KV cache differently."
    )
    return Problem("NoWorkingPair", f"No handoff has ever succeeded between these engines. {advice}")


def _transfer_healthy(context: StatusContext, observed: Observed, conflict: Problem | None = None) -> Condition:
    if conflict:
        return context.condition("TransferHealthy", False, conflict.reason, conflict.message)
    plan, slow = observed.plan or Plan(), slow_engines(observed, context.previous.measured)
    if (health := plan.health).reason == "SlowPairs" and explains_slow_pairs(slow, observed, plan):
        message = f"No link is at fault. Pushes are slow only with engines that are: {', '.join(slow)}."
        return context.condition("TransferHealthy", health.ok, health.reason, message)
    return context.condition("TransferHealthy", health.ok, health.reason, health.message)


def _pairing_status(plan: Plan) -> PairingStatus:
    pairs = plan.pairs().values()
    states = Counter(pair.state for pair in pairs)
    return PairingStatus(
        plan_version=plan.version,
        pairs=len(pairs),
        active=sum(pair.weight > 0 for pair in pairs),
        slow=states[PairState.SLOW],
        failing=sum(states[state] for state in BROKEN_STATES),
    )


def _role_status(trial: Trial, name: str, role: Role) -> RoleStatus:
    observed, current, desired = trial.observed, trial.latest.of(role), trial.spec.desired(role)
    sets = [each for each in observed.engine_sets if each.role is role]
    ready = sum(sum(each.ready) for each in sets)
    shape, serving = trial.spec.role(role).shape, [each for each in observed.serving_engines if each.role is role]
    has_siblings = any(each.data > 1 for each in (shape, *(engine.shape for engine in serving)))
    return RoleStatus(
        desired=desired,
        ready=ready,
        updated=sum(sum(each.ready) for each in sets if each.revision == current),
        summary=f"{ready}/{desired}",
        selector=labels.as_selector(labels.of_role(name, role)),
        revision=current,
        pods_per_engine=shape.pods if shape.pods > 1 else None,
        ready_endpoints=sum(engine.shape.data for engine in serving) if has_siblings else None,
    )
