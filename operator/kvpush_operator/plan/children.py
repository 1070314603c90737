"""The steps that bring a resource's children to what its spec asks for, one rollout step at a time.

They are one group, in an order that is safe to break off anywhere. Above all, an old revision shrinks only once the API
server has accepted every new child.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.status import Wakefulness
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.engines import TEMPLATE_VERSION
from kvpush_operator.plan.actions import (
    Action,
    Apply,
    Delete,
    Patch,
    PostEvent,
    ReconcileAfter,
    RememberCounts,
    Steps,
    annotate,
    label,
)
from kvpush_operator.plan.budget_switch import switch_budgets
from kvpush_operator.plan.budgets import in_pods, must_stay
from kvpush_operator.plan.engine_sets import EngineSet, Goal, rollout_goals
from kvpush_operator.plan.inputs import Desired, History, Inputs
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.preemption import Hold, hold_for_old_engines, sparing_old_engines
from kvpush_operator.plan.problems import Problem
from kvpush_operator.plan.rollout import next_step
from kvpush_operator.plan.scales import leave_count_to_others, scale_steps
from kvpush_operator.plan.trial import Trial
from kvpush_operator.revisions import is_outdated
from kvpush_operator.views.workloads import StatefulSet


def child_steps(inputs: Inputs, desired: Desired) -> tuple[Steps, bool]:
    """Also returns whether they stop any engine."""
    observed, spec, now = inputs.observed, desired.inference.spec, inputs.now
    goals, problems = rollout_goals(spec), desired.trial.problems
    hold = hold_for_old_engines(spec, observed, problems, now)
    sets = hold.applied_to(_next_sets(observed, desired, goals))
    current = {each.role: each for each in sets if each.revision == goals[each.role].revision}
    live = {role: found for role, each in current.items() if (found := observed.stateful_set(each))}
    until_stuck = {problem: problem.seconds_until_stuck(spec.recovery.stuck_pod_seconds, now) for problem in problems}
    stuck = [problem for problem, seconds in until_stuck.items() if seconds <= 0]
    children = _build(observed, desired, sets, current, live, stuck)
    budget_steps = switch_budgets(desired.inference, observed, children)
    actions = [
        *(ReconcileAfter(seconds + 1) for seconds in until_stuck.values() if seconds > 0),
        *_keep_hold(hold, now),
        *_mark_answering_routers(observed),
        *_before_current_sets(inputs.history, current, live),
        *budget_steps,
        *map(Apply, children),
        RememberCounts({each.uid: current[role].replicas * each.shape.pods for role, each in live.items()}),
        *(each for each in _delete_unwanted(observed, children) if each not in budget_steps),
        *(step for each in sets for step in _update_set(desired.trial, each, is_old=each is not current[each.role])),
        *(scale_steps(desired.written, observed) if desired.has_scales else ()),
    ]
    return Steps(actions, is_for_spec=True), any(each.stopping for each in sets)


def commit_notes(observed: Observed, desired: Desired) -> Iterator[Steps]:
    """Gives the model's commit to the pods that were made before it was known."""
    for engine in observed.engines if desired.pins.commit else ():
        if not is_outdated(desired.inference.spec, engine):
            for pod in engine.pods:
                yield Steps(annotate(kinds.POD, pod, labels.COMMIT_ANNOTATION, desired.pins.commit), is_for_spec=True)


def _next_sets(observed: Observed, desired: Desired, goals: Mapping[Role, Goal]) -> list[EngineSet]:
    """A new revision's first step only makes its empty StatefulSet, so that the API server checks its template."""
    empty = [EngineSet(role, goal.revision, goal.key, has_served=False) for role, goal in goals.items()]
    if observed.stateful_sets and (missing := [each for each in empty if not observed.stateful_set(each)]):
        return [*observed.engine_sets, *missing]
    goals = {role: replace(goal, fits=role not in desired.unschedulable) for role, goal in goals.items()}
    sets, goals = desired.trial.as_rollout_sees(observed.sets_for_rollout(goals)), desired.trial.limited(goals)
    return next_step(sets, sparing_old_engines(goals, observed), observed.conflict)


def _build(
    observed: Observed,
    desired: Desired,
    sets: Sequence[EngineSet],
    current: Mapping[Role, EngineSet],
    live: Mapping[Role, StatefulSet],
    stuck: Sequence[Problem],
) -> list[Manifest]:
    spec = desired.inference.spec
    sources = {role: found for role in Role if (found := observed.connector_source(spec, role))}
    versions = {role: min(each.template_version, TEMPLATE_VERSION) for role, each in sources.items()}
    children = build_children(
        desired.inference,
        desired.installation,
        {role: each.replicas for role, each in current.items()},
        must_stay=in_pods(must_stay(spec, sets, stuck), observed),
        cut_off_roles=observed.cut_off_roles,
        template_versions=versions | {role: each.template_version for role, each in live.items()},
        connector_images={role: each.connector_image for role, each in sources.items()},
        running_shapes=[(Role(each.role), each.shape) for each in observed.stateful_sets],
        lifts_gates=True,
        is_asleep=observed.wakefulness(spec) is not Wakefulness.AWAKE,
        internal_key=desired.internal_key,
        pins=desired.pins,
        marks={role: desired.trial.marks(role) for role in Role},
    )
    for deployment in (each for each in children if each["kind"] == kinds.DEPLOYMENT.name):
        leave_count_to_others(deployment, desired.written)
    return children


def _keep_hold(hold: Hold, now: str) -> Iterator[Action]:
    """Notes a new hold on its StatefulSets, so that it outlasts their pods, and sets a timer for its end."""
    if hold.held:
        yield ReconcileAfter(hold.seconds_left + 1)
    if hold.cause:
        for each in hold.held:
            since = hold.failing_since.get(each.name) or each.failing_since
            notes = {labels.GAVE_WAY_ANNOTATION: now, labels.FAILING_SINCE_ANNOTATION: since}
            yield Patch(kinds.STATEFUL_SET, each, {"metadata": {"annotations": notes}})
        names = " and ".join(each.name for each in hold.held if each.spec.replicas)
        why = f"Stopped {names} for now ({hold.cause}), because an engine that has served needs the GPUs."
        yield PostEvent("GaveWay", why)


def _mark_answering_routers(observed: Observed) -> Iterator[Action]:
    """This must come before the Service selects by that mark."""
    if labels.ROUTER_ROLE in observed.cut_off_roles:
        for router in (pod for pod in observed.pods if pod.is_router):
            yield from label(router, labels.ANSWERING, "true" if router in observed.serving_routers else None)


def _before_current_sets(
    history: History, current: Mapping[Role, EngineSet], live: Mapping[Role, StatefulSet]
) -> Iterator[Action]:
    """Tells of a count that was set by hand, once, and moves a first ordinal, which no manifest holds."""
    yield RememberCounts({})
    for role, each in live.items():
        expected = history.counts.get(each.uid, each.spec.replicas), current[role].replicas * each.shape.pods
        if each.spec.replicas not in expected:
            why = f"StatefulSet {each.name} was scaled by hand, and is set back. Change spec.{role}.replicas."
            yield PostEvent("ReplicasReset", why, is_warning=True)
        if current[role].start * each.shape.pods != each.spec.ordinals.start:
            yield from _resize(each, current[role])


def _delete_unwanted(observed: Observed, children: Sequence[Manifest]) -> Iterator[Action]:
    wanted = {(child["kind"], child["metadata"]["name"]) for child in children}
    for kind, live in observed.optional_children.items():
        yield from (Delete(kind, each) for each in live if (kind.name, each.name) not in wanted)


def _update_set(trial: Trial, planned: EngineSet, is_old: bool) -> Iterator[Action]:
    """Scales an old revision's StatefulSet, and deletes it once its last pod has gone."""
    if (live := trial.observed.stateful_set(planned)) is None:
        return
    if is_old and not planned.engines and not trial.keeps(planned):
        yield Delete(kinds.STATEFUL_SET, live)
        return
    if planned.has_served and not live.has_served:
        yield from annotate(kinds.STATEFUL_SET, live, labels.HAS_SERVED_ANNOTATION, "true")
    if is_old:
        yield from _resize(live, planned)


def _resize(live: StatefulSet, planned: EngineSet) -> Iterator[Action]:
    """The first ordinal and the count change in one write, or a pod would be made or stopped in between."""
    start, pods = planned.start * live.shape.pods, planned.replicas * live.shape.pods
    if start != live.spec.ordinals.start:
        yield Patch(kinds.STATEFUL_SET, live, {"spec": {"replicas": pods, "ordinals": {"start": start}}})
    elif pods != live.spec.replicas:
        yield Patch(kinds.STATEFUL_SET, live, {"spec": {"replicas": pods}})
