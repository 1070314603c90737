"""Builds a resource's status from what is observed.

It has four conditions. `Ready` says whether requests can be served, and `Progressing` whether pods have yet to match
the spec. `Degraded` names the one problem that most needs attention. `TransferHealthy` repeats the plan's health.
The same observations always give the same status, so an idle resource causes no writes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvpush_common import labels
from kvpush_common.plan import BROKEN_STATES, PairState, Plan
from kvpush_common.text import plain_text
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.status import Condition, PairingStatus, RoleStatus, Status
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import Problem, find_problems
from kvpush_operator.planning.rollout import has_pair
from kvpush_operator.revisions import pairing_key, revision

MAX_MESSAGE = 2000
STATUSES: dict[bool | None, Literal["True", "False", "Unknown"]] = {True: "True", False: "False", None: "Unknown"}


@dataclass(frozen=True)
class StatusContext:
    """What a new status needs besides the observations: the previous status, the spec's generation, and the time."""

    previous: Status
    generation: int
    now: str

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
    serving = bool(observed.ready_routers and any(any(each.ready) for each in observed.engine_sets))
    advice = f"{message}. Nothing was changed: correct the resource."
    conditions = [
        context.condition("Ready", serving, "InvalidSpec", "The last valid spec is serving." if serving else advice),
        context.condition("Progressing", False, "InvalidSpec", advice),
        context.condition("Degraded", True, "InvalidSpec", advice),
        _transfer_healthy(context, observed),
    ]
    return context.previous.model_copy(update={"observed_generation": context.generation, "conditions": conditions})


def build_status(context: StatusContext, inference: Inference, observed: Observed, problem: Problem | None) -> Status:
    """`problem` is what stopped the reconcile, if anything did. It is reported ahead of any other."""
    roles = {role: _role_status(inference, observed, role) for role in Role}
    conflict = observed.conflict(*(revision(inference.spec, role) for role in (Role.PREFILL, Role.DECODE)))
    pairing_fault = Problem("IncompatibleEngines", plain_text(conflict)) if conflict else _never_worked(observed.plan)
    ready = _ready(context, inference, observed, roles, pairing_fault)
    progressing = _progressing(context, inference, observed, roles)
    problem = problem or (pairing_fault if conflict else _worst(find_problems(observed)) or pairing_fault)
    if not problem and ready.reason == "ServingUnsplit" and progressing.reason != "RollingOut":
        problem = Problem("RoleUnavailable", f"{ready.message} {_look_at_pods(inference)}")
    degraded = problem or Problem("AsExpected", "Nothing needs attention.")
    key = pairing_key(inference.spec)
    endpoints = (endpoint for engine in observed.engines for endpoint in engine.endpoints)
    zones = sorted({each.topology.zone for each in endpoints if each.pairing_key == key and each.topology.zone})
    return Status(
        observed_generation=context.generation,
        conditions=[
            ready,
            progressing,
            context.condition("Degraded", bool(problem), degraded.reason, degraded.message),
            _transfer_healthy(context, observed, pairing_fault if conflict and ready.status != "True" else None),
        ],
        prefill=roles[Role.PREFILL],
        decode=roles[Role.DECODE],
        endpoint=f"http://{inference.name}.{inference.namespace}.svc:{inference.spec.router.service.port}",
        zone=",".join(zones) or None,
        pairing_key=key,
        pairing=_pairing_status(observed.plan) if observed.plan else None,
    )


def changes_to_announce(before: Status, after: Status) -> Iterator[Condition]:
    """Yields the conditions that are worth an Event: each new problem, and a rollout's start and end."""

    def reasons(type: str) -> tuple[str, ...]:
        return tuple(condition.reason if (condition := status.condition(type)) else "" for status in (before, after))

    was, now = reasons("Degraded")
    if was != now and after.holds("Degraded") and (degraded := after.condition("Degraded")):
        yield degraded
    was, now = reasons("Progressing")
    if was != now and now in ("RollingOut", "UpToDate") and (progressing := after.condition("Progressing")):
        yield progressing


def _worst(problems: list[Problem]) -> Problem | None:
    """Returns the first problem, with a count of the others. A scheduling gate is only a wait, so it comes last."""
    if not problems:
        return None
    first = min(problems, key=lambda problem: problem.reason == "SchedulingGated")
    others = f" Other pods with a problem: {len(problems) - 1}." if problems[1:] else ""
    return Problem(first.reason, first.message + others)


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
    health = (observed.plan or Plan()).health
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


def _role_status(inference: Inference, observed: Observed, role: Role) -> RoleStatus:
    current, desired = revision(inference.spec, role), inference.spec.desired(role)
    sets = [each for each in observed.engine_sets if each.role is role]
    ready = sum(sum(each.ready) for each in sets)
    return RoleStatus(
        desired=desired,
        ready=ready,
        updated=sum(sum(each.ready) for each in sets if each.revision == current),
        summary=f"{ready}/{desired}",
        selector=",".join(f"{name}={value}" for name, value in labels.of_role(inference.name, role).items()),
        revision=current,
    )


def _ready(
    context: StatusContext,
    inference: Inference,
    observed: Observed,
    roles: dict[Role, RoleStatus],
    pairing_fault: Problem | None,
) -> Condition:
    wanted = {role for role, status in roles.items() if status.desired}
    if inference.spec.suspend:
        return context.condition("Ready", False, "Suspended", "Set spec.suspend to false to resume.")
    if not wanted or not inference.spec.router.replicas:
        return context.condition("Ready", False, "ScaledToZero", "Serving needs a router and at least one engine.")
    serving = [each for each in observed.engine_sets if any(each.ready)]
    is_paired = has_pair(serving, observed.conflict)
    if pairing_fault and wanted == set(Role) and (pairing_fault.reason == "NoWorkingPair" or not is_paired):
        return context.condition("Ready", False, pairing_fault.reason, pairing_fault.message)
    complete = is_paired if wanted == set(Role) else any(each.role in wanted for each in serving)
    # One role alone keeps a resource Ready, but cannot make it Ready: whoever waits for that expects a working pair.
    if not complete and not (serving and context.previous.holds("Ready")):
        return context.condition("Ready", False, "WaitingForEngines", f"{_counts(roles)} {_look_at_pods(inference)}")
    if not observed.ready_routers:
        return context.condition("Ready", False, "WaitingForRouter", f"No router is ready. {_look_at_pods(inference)}")
    if not complete:
        return context.condition(
            "Ready", True, "ServingUnsplit", f"Engines serve alone, with no pair. {_counts(roles)}"
        )
    return context.condition("Ready", True, "Serving", _counts(roles))


def _progressing(
    context: StatusContext, inference: Inference, observed: Observed, roles: dict[Role, RoleStatus]
) -> Condition:
    if old := sum(each.engines for each in observed.engine_sets if each.revision != roles[each.role].revision):
        return context.condition("Progressing", True, "RollingOut", f"Engines of older revisions left: {old}.")
    if any(status.updated < status.desired for status in roles.values()):
        return context.condition("Progressing", True, "StartingEngines", _counts(roles))
    desired = sum(status.desired for status in roles.values())
    if stopping := sum(each.engines for each in observed.engine_sets) - desired:
        return context.condition("Progressing", True, "DrainingEngines", f"Engines left to stop: {stopping}.")
    if not (observed.router and observed.router.is_rolled_out(inference.spec.router.replicas)):
        return context.condition("Progressing", True, "UpdatingRouters", "The router's Deployment is rolling out.")
    return context.condition("Progressing", False, "UpToDate", "Everything runs as the spec asks.")


def _counts(roles: dict[Role, RoleStatus]) -> str:
    return "Ready engines: " + ", ".join(f"{status.summary} {role}" for role, status in roles.items()) + "."


def _look_at_pods(inference: Inference) -> str:
    return f"See: kubectl get pods -n {inference.namespace} -l {labels.INSTANCE}={inference.name}"
