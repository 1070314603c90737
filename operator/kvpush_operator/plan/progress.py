"""Says how far a change has got: the rollout's state, each starting pod's stage, and the `Progressing` condition."""

from collections.abc import Mapping, Sequence

from kvpush_connector.contract import Role, Stage, Start
from kvpush_operator.api.rollout import Check, RolloutState, RolloutStatus
from kvpush_operator.api.status import AdapterStatus, RoleStatus, StartingPod
from kvpush_operator.plan.findings import UNKNOWN
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import Problem
from kvpush_operator.plan.standing import Standing
from kvpush_operator.plan.trial import Trial
from kvpush_operator.revisions import is_outdated
from kvpush_operator.views.pods import Pod

MOST_STARTING = 16
PERCENT_STEP = 5  # so that a download is a few writes of the status
ROLLING = ("RollingOut", "Paused", "GoingBack")
WAITS = {
    Check.PREFLIGHT: "is being tried in pods with no GPU. No engine has been stopped for it",
    Check.ANSWERS: "waits for its first engine, whose answers are held against the old revision's",
    Check.HANDOFF: "waits for its first pair, whose split answers must match its unsplit ones",
}


def rollout_status(trial: Trial) -> RolloutStatus:
    latest, old = trial.latest, _old_engines(trial)

    def status(state: RolloutState, check: Check | None, what: str) -> RolloutStatus:
        return RolloutStatus(
            revision=latest.number, state=state, check=check, message=f"Revision {latest.number} {what}"
        )

    if latest.failure and trial.is_held_back:
        instead = f"Revision {trial.running.number} runs in its place" if trial.fallback else "No engine is replaced"
        what = f"is held back. {latest.failure.message} {instead}, and the next edit tries again."
        return status(RolloutState.HELD_BACK, latest.failure.check, what)
    if trial.asked.rollout.paused and trial.older_sets:
        share = f", with {trial.share}% of the new sessions" if trial.share else ""
        return status(RolloutState.PAUSED, trial.check, f"is paused{share}. Engines of older revisions left: {old}.")
    if trial.pending and (check := trial.check):
        wait = WAITS.get(check) or f"has {trial.share}% of the new sessions, and is compared with the old revision"
        found = trial.observed.findings.verdicts.get((latest.number, check), UNKNOWN).message
        return status(RolloutState.CHECKING, check, f"{wait}. {found}".strip())
    if trial.fallback and not (latest.is_good or old):
        return status(RolloutState.CHECKING, trial.check, "waits for its first engines.")
    if old:
        return status(RolloutState.REPLACING, trial.check, f"is rolling out. Engines of older revisions left: {old}.")
    return status(
        RolloutState.COMPLETE, trial.check, "has replaced all older engines." if latest.number > 1 else "is the first."
    )


def failed_check(trial: Trial) -> Problem | None:
    if (failure := trial.latest.failure) is None:
        return None
    if trial.is_held_back:
        message = rollout_status(trial).message
    else:
        message = f"{failure.message} So the engines serve unsplit. Run `kvpush verify` for more."
    overrule = (
        "change rollout.canary" if failure.check is Check.CANARY else f"add {failure.check} to rollout.skipChecks"
    )
    return Problem(failure.reason, f"{message} To overrule the check, {overrule}.")


def progress(trial: Trial, roles: Mapping[Role, RoleStatus], adapters: Sequence[AdapterStatus]) -> Standing:
    spec, observed, rollout = trial.spec, trial.observed, rollout_status(trial)
    is_short = any(len(trial.serving(trial.running, [role])) < spec.desired(role) for role in Role)
    if trial.is_held_back:
        is_going_back = trial.fallback is not None and bool(is_short or _old_engines(trial))
        return Standing(is_going_back, "GoingBack" if is_going_back else "HeldBack", rollout.message)
    if rollout.state is RolloutState.PAUSED:
        return Standing(True, "Paused", rollout.message)
    if _old_engines(trial) or (trial.pending and trial.fallback):
        return Standing(True, "RollingOut", rollout.message)
    if is_short:
        return Standing(True, "StartingEngines", counts_of(roles))
    if trial.pending:
        return Standing(True, "Verifying", rollout.message)
    if stopping := sum(each.engines for each in observed.engine_sets) - sum(map(spec.desired, Role)):
        return Standing(True, "DrainingEngines", f"Engines left to stop: {stopping}.")
    if not (observed.router and observed.router.is_rolled_out(spec.router.replicas)):
        return Standing(True, "UpdatingRouters", "The router's Deployment is rolling out.")
    if names := [each.name for each in adapters if not each.problem and each.loaded < len(observed.serving_engines)]:
        return Standing(True, "LoadingAdapters", f"Some engines have yet to load: {', '.join(names)}.")
    return Standing(False, "UpToDate", "Everything runs as the spec asks.")


def counts_of(roles: Mapping[Role, RoleStatus]) -> str:
    return "Ready engines: " + ", ".join(f"{status.summary} {role}" for role, status in roles.items()) + "."


def starting_pods(observed: Observed) -> list[StartingPod]:
    pods = sorted(
        (pod for engine in observed.engines for pod in engine.pods if pod.is_starting), key=lambda it: it.name
    )
    starts = ((pod, start) for pod in pods if (start := _start_of(pod, observed)))
    return [StartingPod(pod=pod.name, stage=it.stage, percent=it.percent) for pod, it in starts][:MOST_STARTING]


def rounded(start: Start) -> Start:
    return Start(start.stage, start.percent and start.percent - start.percent % PERCENT_STEP)


def _start_of(pod: Pod, observed: Observed) -> Start | None:
    if not pod.spec.node_name:
        return Start(Stage.SCHEDULING)
    if not (pod.engine_container and pod.engine_container.state.running):
        return None if pod.crashes else Start(Stage.IMAGE)
    return observed.findings.starts.get(pod.uid, Start(Stage.WEIGHTS) if pod.has_file_server else None)


def _old_engines(trial: Trial) -> int:
    return sum(each.engines for each in trial.observed.engine_sets if is_outdated(trial.spec, each))
