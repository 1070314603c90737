"""Says what is running, and what needs attention. The same facts give the same status, so idling writes nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvpush_common import labels
from kvpush_common.plan import BROKEN_STATES, PairState, Plan
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.status import Condition, PairingStatus, RoleStatus, Status
from kvpush_operator.manifests import meta
from kvpush_operator.planning.observed import Observed, label, pod_topology
from kvpush_operator.planning.problems import Problem, find_problems, plain_text
from kvpush_operator.planning.revisions import pairing_key, revision
from kvpush_operator.planning.rollout import has_pair

MAX_MESSAGE = 2000
STATUSES: dict[bool | None, Literal["True", "False", "Unknown"]] = {True: "True", False: "False", None: "Unknown"}


@dataclass(frozen=True)
class Moment:
    """The status before this one, and when and for which generation this one is made."""

    previous: Status
    generation: int
    now: str

    def condition(self, type: str, holds: bool | None, reason: str, message: str) -> Condition:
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


def invalid_status(moment: Moment, observed: Observed, message: str) -> Status:
    """What runs is left alone, so it may well go on serving."""
    serving = bool(observed.ready_routers and any(any(group.ready) for group in observed.groups))
    advice = f"{message}. Nothing was changed: correct the resource."
    conditions = [
        moment.condition("Ready", serving, "InvalidSpec", "The last valid spec is serving." if serving else advice),
        moment.condition("Progressing", False, "InvalidSpec", advice),
        moment.condition("Degraded", True, "InvalidSpec", advice),
        _transfer_healthy(moment, observed),
    ]
    return moment.previous.model_copy(update={"observed_generation": moment.generation, "conditions": conditions})


def build_status(moment: Moment, inference: Inference, observed: Observed, problem: Problem | None) -> Status:
    roles = {role: _role_status(inference, observed, role) for role in Role}
    conflict = observed.conflict(*(revision(inference.spec, role) for role in (Role.PREFILL, Role.DECODE)))
    refusal = Problem("IncompatibleEngines", plain_text(conflict)) if conflict else _never_worked(observed.plan)
    ready = _ready(moment, inference, observed, roles, refusal)
    progressing = _progressing(moment, inference, observed, roles)
    problem = problem or (refusal if conflict else _worst(find_problems(observed)) or refusal)
    if not problem and ready.reason == "ServingUnsplit" and progressing.reason != "RollingOut":
        problem = Problem("RoleUnavailable", f"{ready.message} {_look_at_pods(inference)}")
    degraded = problem or Problem("AsExpected", "Nothing needs attention.")
    key = pairing_key(inference.spec)
    topologies = (pod_topology(pod) for pod in observed.engine_pods if label(pod, labels.PAIRING_KEY) == key)
    zones = sorted({topology.zone for topology in topologies if topology and topology.zone})
    return Status(
        observed_generation=moment.generation,
        conditions=[
            ready,
            progressing,
            moment.condition("Degraded", bool(problem), degraded.reason, degraded.message),
            _transfer_healthy(moment, observed, refusal if conflict and ready.status != "True" else None),
        ],
        prefill=roles[Role.PREFILL],
        decode=roles[Role.DECODE],
        endpoint=f"http://{inference.name}.{inference.namespace}.svc:{inference.spec.router.service.port}",
        zone=",".join(zones) or None,
        pairing_key=key,
        pairing=_pairing_status(observed.plan) if observed.plan else None,
    )


def news(before: Status, after: Status) -> Iterator[Condition]:
    """The changes that are worth an Event: each new problem, and a rollout's start and end."""

    def reasons(type: str) -> tuple[str, ...]:
        return tuple(condition.reason if (condition := status.condition(type)) else "" for status in (before, after))

    was, now = reasons("Degraded")
    if was != now and after.holds("Degraded") and (degraded := after.condition("Degraded")):
        yield degraded
    was, now = reasons("Progressing")
    if was != now and now in ("RollingOut", "UpToDate") and (progressing := after.condition("Progressing")):
        yield progressing


def _worst(problems: list[Problem]) -> Problem | None:
    """A fault comes before a wait."""
    if not problems:
        return None
    first = min(problems, key=lambda problem: problem.reason == "SchedulingGated")
    others = f" Other pods with a problem: {len(problems) - 1}." if problems[1:] else ""
    return Problem(first.reason, first.message + others)


def _never_worked(plan: Plan | None) -> Problem | None:
    """Catches what the engines' identities do not show, such as a blocked fabric or a layout that we do not know."""
    pairs = list(plan.pairs().values()) if plan else []
    if not pairs or any(pair.state not in BROKEN_STATES or pair.seconds_per_token is not None for pair in pairs):
        return None
    advice = (
        "Look in a prefill engine's log for the cause. Check that the nodes' security group allows all traffic to and"
        " from itself, and that prefill.args and decode.args do not shape the KV cache differently."
    )
    return Problem("NoWorkingPair", f"No handoff has ever succeeded between these engines. {advice}")


def _transfer_healthy(moment: Moment, observed: Observed, conflict: Problem | None = None) -> Condition:
    if conflict:
        return moment.condition("TransferHealthy", False, conflict.reason, conflict.message)
    health = (observed.plan or Plan()).health
    return moment.condition("TransferHealthy", health.ok, health.reason, health.message)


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
    groups = [group for group in observed.groups if group.role is role]
    ready = sum(sum(group.ready) for group in groups)
    return RoleStatus(
        desired=desired,
        ready=ready,
        updated=sum(sum(group.ready) for group in groups if group.revision == current),
        summary=f"{ready}/{desired}",
        selector=",".join(f"{name}={value}" for name, value in meta.selector(inference, role).items()),
        revision=current,
    )


def _ready(
    moment: Moment, inference: Inference, observed: Observed, roles: dict[Role, RoleStatus], refusal: Problem | None
) -> Condition:
    wanted = {role for role, status in roles.items() if status.desired}
    if inference.spec.suspend:
        return moment.condition("Ready", False, "Suspended", "Set spec.suspend to false to resume.")
    if not wanted or not inference.spec.router.replicas:
        return moment.condition("Ready", False, "ScaledToZero", "Serving needs a router and at least one engine.")
    serving = [group for group in observed.groups if any(group.ready)]
    is_paired = has_pair(serving, observed.conflict)
    if refusal and wanted == set(Role) and (refusal.reason == "NoWorkingPair" or not is_paired):
        return moment.condition("Ready", False, refusal.reason, refusal.message)
    complete = is_paired if wanted == set(Role) else any(group.role in wanted for group in serving)
    # One role alone keeps a resource Ready, but does not make it so: who waits for Ready expects a working pair.
    if not complete and not (serving and moment.previous.holds("Ready")):
        return moment.condition("Ready", False, "WaitingForEngines", f"{_counts(roles)} {_look_at_pods(inference)}")
    if not observed.ready_routers:
        return moment.condition("Ready", False, "WaitingForRouter", f"No router is ready. {_look_at_pods(inference)}")
    if not complete:
        return moment.condition("Ready", True, "ServingUnsplit", f"Engines serve alone, with no pair. {_counts(roles)}")
    return moment.condition("Ready", True, "Serving", _counts(roles))


def _progressing(moment: Moment, inference: Inference, observed: Observed, roles: dict[Role, RoleStatus]) -> Condition:
    if old := sum(group.pods for group in observed.groups if group.revision != roles[group.role].revision):
        return moment.condition("Progressing", True, "RollingOut", f"Engines of older revisions left: {old}.")
    if any(status.updated < status.desired for status in roles.values()):
        return moment.condition("Progressing", True, "StartingEngines", _counts(roles))
    if stopping := sum(group.pods for group in observed.groups) - sum(status.desired for status in roles.values()):
        return moment.condition("Progressing", True, "DrainingEngines", f"Engines left to stop: {stopping}.")
    if not _is_rolled_out(observed, inference.spec.router.replicas):
        return moment.condition("Progressing", True, "UpdatingRouters", "The router's Deployment is rolling out.")
    return moment.condition("Progressing", False, "UpToDate", "Everything runs as the spec asks.")


def _is_rolled_out(observed: Observed, replicas: int) -> bool:
    if observed.router is None:
        return False
    status = observed.router.get("status", {})
    counts = {status.get(name, 0) for name in ("replicas", "updatedReplicas", "readyReplicas")}
    return counts == {replicas} and status.get("observedGeneration") == observed.router["metadata"]["generation"]


def _counts(roles: dict[Role, RoleStatus]) -> str:
    return "Ready engines: " + ", ".join(f"{status.summary} {role}" for role, status in roles.items()) + "."


def _look_at_pods(inference: Inference) -> str:
    return f"See: kubectl get pods -n {inference.namespace} -l {labels.INSTANCE}={inference.name}"
