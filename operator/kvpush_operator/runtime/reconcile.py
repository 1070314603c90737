"""Reconciles one resource. Every event, restart and drift takes this same path.

1. Observe: read the resource and its children from the cache, and what its routers can reach.
2. Plan: work out the next rollout step, and build every child's manifest.
3. Apply: write the children that differ, then shrink the old revisions.
4. Report: write the status if it has changed, and post an Event for what is new in it.

No decision depends on an earlier pass. The writes that it makes cause the events that start the next.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference, read_status
from kvpush_operator.api.status import AutoscalingStatus, Status, Wakefulness
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.engines import template_version_beside
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.planning.budgets import in_pods, must_stay
from kvpush_operator.planning.counts import with_winning_counts
from kvpush_operator.planning.engine_sets import EngineSet, Goal, rollout_goals
from kvpush_operator.planning.giving_way import Hold, hold_for_old_engines, sparing_old_engines
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import Problem, find_problems
from kvpush_operator.planning.rollout import next_step
from kvpush_operator.planning.status import StatusContext, build_status, changes_to_announce, invalid_status
from kvpush_operator.runtime.applier import Applier, NameTaken
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.runtime.events import post_event, timestamp
from kvpush_operator.runtime.identities import Identities
from kvpush_operator.runtime.nodes import Nodes
from kvpush_operator.runtime.patcher import Patcher
from kvpush_operator.runtime.reach_loop import ReachLoop
from kvpush_operator.runtime.refusals import explain_refusal
from kvpush_operator.runtime.room import revision_fits
from kvpush_operator.runtime.scales import Scales, leave_count_to_others
from kvpush_operator.views.workloads import StatefulSet

OPTIONAL_KINDS = (kinds.DISRUPTION_BUDGET, kinds.NETWORK_POLICY)
LOAD_LOOPS_FIELDS = {"autoscaling", "moved_work"}  # of the status. `load_loop` writes them, and a reconcile must not


@dataclass
class Reconciler:
    kube: Kube
    cache: Cache
    applier: Applier
    installation: Installation
    identities: Identities
    reach: ReachLoop
    reconcile_after: Callable[[Key, float], None]
    scales: Scales | None  # none if the cluster has no InferenceRoles

    def __post_init__(self) -> None:
        self._patcher = Patcher(self.kube, self.cache, Nodes(self.kube))
        self._counts_set: dict[Key, dict[str, int]] = {}  # by StatefulSet uid. Only for telling of a count set by hand

    async def reconcile(self, key: Key) -> None:
        resource = self.cache.resource(key)
        if resource is None:
            self.applier.forget(key)
            self.identities.forget(key)
            self.reach.forget(key)
            self._counts_set.pop(key, None)
            return
        context = StatusContext(read_status(resource), resource["metadata"]["generation"], timestamp())
        try:
            written = read_inference(resource, is_stored=True)
        except InvalidResource as error:
            await self._report(
                resource, context, invalid_status(context, await self._observe(key, resource), str(error))
            )
            return
        observed = await self._observe(key, resource)
        inference = with_winning_counts(written, observed)
        try:
            await self._apply(key, resource, written, inference, observed, context.now)
            if self.scales:
                await self.scales.keep(key, written, observed)
        except (NameTaken, KubeError) as error:
            if problem := explain_refusal(error):
                observed = await self._observe(key, resource)
                await self._report(resource, context, build_status(context, inference, observed, problem))
            raise
        await self._report(
            resource, context, build_status(context, inference, await self._observe(key, resource), None)
        )

    async def _observe(self, key: Key, resource: Manifest) -> Observed:
        reach = await self.reach.current(key, resource)
        autoscaling = read_status(resource).autoscaling or AutoscalingStatus()
        observed = replace(self.cache.observe(key, resource["metadata"]["uid"]), reach=reach, autoscaling=autoscaling)
        return replace(observed, identities=await self.identities.read(key, observed))

    async def _apply(
        self, key: Key, resource: Manifest, written: Inference, inference: Inference, observed: Observed, now: str
    ) -> None:
        """`inference` is the resource as it is `written`, but with the counts that others have set."""
        goals = rollout_goals(inference.spec)
        problems = find_problems(observed)
        hold = hold_for_old_engines(inference.spec, observed, problems, now)
        await self._keep_hold(key, resource, hold, now)
        sets = hold.applied_to(await self._plan(inference, observed, goals))
        current = {each.role: each for each in sets if each.revision == goals[each.role].revision}
        live = {role: found for role, each in current.items() if (found := observed.stateful_set(each))}
        stuck = self._stuck_problems(key, inference, problems, now)
        sources = {role: found for role in Role if (found := observed.connector_source(inference.spec, role))}
        versions = {role: template_version_beside(each.template_version) for role, each in sources.items()}
        children = build_children(
            inference,
            self.installation,
            {role: each.replicas for role, each in current.items()},
            must_stay=in_pods(must_stay(inference.spec, sets, stuck), observed),
            cut_off_roles=observed.cut_off_roles,
            template_versions=versions | {role: each.template_version for role, each in live.items()},
            connector_images={role: each.connector_image for role, each in sources.items()},
            running_shapes=[(Role(each.role), each.shape) for each in observed.stateful_sets],
            lifts_gates=True,
            is_asleep=observed.wakefulness(inference.spec) is not Wakefulness.AWAKE,
        )
        if labels.ROUTER_ROLE in observed.cut_off_roles:  # before the Service selects by that mark
            for router in (pod for pod in observed.pods if pod.is_router):
                await self._patcher.mark_answering(router, router in observed.serving_routers)
        counts_set = self._counts_set.pop(key, {})
        pods = {role: current[role].replicas * each.shape.pods for role, each in live.items()}
        for role, each in live.items():
            if each.spec.replicas not in (counts_set.get(each.uid, each.spec.replicas), pods[role]):
                message = f"StatefulSet {each.name} was scaled by hand, and is set back. Change spec.{role}.replicas."
                await post_event(self.kube, resource, "ReplicasReset", message, is_warning=True)
            if current[role].start * each.shape.pods != each.spec.ordinals.start:
                await self._patcher.resize(each, current[role])
        for child in children:
            if child["kind"] == kinds.DEPLOYMENT.name:
                leave_count_to_others(child, written)
            await self.applier.apply(key, child)
        self._counts_set[key] = {each.uid: pods[role] for role, each in live.items()}
        await self._delete_unwanted(key, inference, children)
        for planned in sets:
            await self._update_set(key, observed.stateful_set(planned), planned, planned is not current[planned.role])
        for engine in observed.engines:
            for pod in engine.pods:
                await self._patcher.annotate_topology(pod)

    async def _plan(self, inference: Inference, observed: Observed, goals: dict[Role, Goal]) -> list[EngineSet]:
        """A new revision's first step only makes its empty StatefulSet, so that the API server checks its template."""
        empty = [EngineSet(role, goal.revision, goal.key, has_served=False) for role, goal in goals.items()]
        if observed.stateful_sets and (missing := [each for each in empty if not observed.stateful_set(each)]):
            return [*observed.engine_sets, *missing]
        goals = {
            role: replace(goal, fits=await revision_fits(self.kube, self.cache, inference, observed, role, goal))
            for role, goal in goals.items()
        }
        return next_step(observed.sets_for_rollout(goals), sparing_old_engines(goals, observed), observed.conflict)

    def _stuck_problems(self, key: Key, inference: Inference, problems: list[Problem], now: str) -> list[Problem]:
        """Returns the problems that have outlasted their grace period. No event marks the next, so it sets a timer."""
        grace = inference.spec.recovery.stuck_pod_seconds
        left = {problem: problem.seconds_until_stuck(grace, now) for problem in problems}
        if waits := [seconds for seconds in left.values() if seconds > 0]:
            self.reconcile_after(key, min(waits) + 1)
        return [problem for problem, seconds in left.items() if seconds <= 0]

    async def _keep_hold(self, key: Key, resource: Manifest, hold: Hold, now: str) -> None:
        """Notes a new hold on its StatefulSets, so that it outlasts their pods, and sets a timer for its end."""
        if hold.held:
            self.reconcile_after(key, hold.seconds_left + 1)
        if hold.cause:
            for each in hold.held:
                await self._patcher.note_that_it_gave_way(each, now, hold.failing_since.get(each.name))
            names = " and ".join(each.name for each in hold.held if each.spec.replicas)
            message = f"Stopped {names} for now ({hold.cause}), because an engine that has served needs the GPUs."
            await post_event(self.kube, resource, "GaveWay", message, is_warning=False)

    async def _delete_unwanted(self, key: Key, inference: Inference, children: list[Manifest]) -> None:
        wanted = {(child["kind"], child["metadata"]["name"]) for child in children}
        for kind in OPTIONAL_KINDS:
            for child in self.cache.all(key, kind):
                if (kind.name, child.name) not in wanted and child.is_owned_by(inference.uid):
                    await self.applier.delete(key, kind, child)

    async def _update_set(self, key: Key, live: StatefulSet | None, planned: EngineSet, is_old: bool) -> None:
        """Scales an old revision's StatefulSet down, and deletes it once its last pod has gone."""
        if live is None:
            return
        if is_old and not planned.engines:
            await self.applier.delete(key, kinds.STATEFUL_SET, live)
            return
        if planned.has_served and not live.has_served:
            await self._patcher.note_that_it_served(live)
        if is_old:
            await self._patcher.resize(live, planned)

    async def _report(self, resource: Manifest, context: StatusContext, status: Status) -> None:
        fields, before = (
            each.model_dump(mode="json", exclude_none=True, exclude=LOAD_LOOPS_FIELDS)
            for each in (status, context.previous)
        )
        if fields == before:
            return
        manifest = {
            "apiVersion": kinds.INFERENCE.api_version,
            "kind": kinds.INFERENCE.name,
            "metadata": {field: resource["metadata"][field] for field in ("name", "namespace", "uid")},
            "status": fields,
        }
        self.cache.put(kinds.INFERENCE, await self.kube.apply(kinds.INFERENCE, manifest, "/status"))
        for condition in changes_to_announce(context.previous, status):
            await post_event(self.kube, resource, condition.reason, condition.message, condition.type == "Degraded")
