"""What is running for one resource. This is what the plan and the status are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kvpush_common.kinds import Kind
from kvpush_common.plan import Plan
from kvpush_connector.contract import Identity, Role
from kvpush_connector.pair_rules import why_cannot_pair
from kvpush_operator.api.rollout import Revision
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import AdapterStatus, AutoscalingStatus, Wakefulness
from kvpush_operator.engines import Engine, engines_of
from kvpush_operator.plan.engine_sets import EngineSet, Goal
from kvpush_operator.plan.findings import Findings
from kvpush_operator.plan.reachability import Reachability
from kvpush_operator.revisions import pairing_key, revision
from kvpush_operator.views.base import Object
from kvpush_operator.views.events import Event
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import Deployment, InferenceRole, StatefulSet

MOST_WEIGHTS = 4


@dataclass(frozen=True)
class Observed:
    stateful_sets: Sequence[StatefulSet]
    pods: Sequence[Pod]  # of engines and routers
    router: Deployment | None = None
    plan: Plan | None = None
    # The latest FailedCreate or FailedMount Event about each object, by that object's uid.
    warnings: Mapping[str, Event] = field(default_factory=dict)
    identities: Mapping[str, Identity] = field(default_factory=dict)  # of the engines that serve, by their runs
    reachability: Reachability = field(default_factory=Reachability)
    scales: Mapping[str, InferenceRole] = field(default_factory=dict)  # by role
    autoscaling: AutoscalingStatus = field(default_factory=AutoscalingStatus)  # as the resource's status has it
    optional_children: Mapping[Kind, Sequence[Object]] = field(default_factory=dict)
    preflights: Sequence[Pod] = ()
    revisions: Sequence[Revision] = ()  # as the resource's status has them, like the next
    adapters: Sequence[AdapterStatus] = ()
    findings: Findings = field(default_factory=Findings)

    def wakefulness(self, spec: Spec) -> Wakefulness:
        """An edit of the spec counts at once, before the autoscaler has seen it."""
        may_sleep = spec.autoscaling.idle_seconds_to_zero and not spec.suspend
        return self.autoscaling.state if may_sleep and self.autoscaling.state else Wakefulness.AWAKE

    @cached_property
    def engines(self) -> list[Engine]:
        return engines_of(self.pods)

    @property
    def serving_routers(self) -> list[Pod]:
        """The routers that clients can reach through the Service. That includes those that are only cut off."""
        serving = (pod for pod in self.pods if pod.is_router and self.reachability.is_serving(pod))
        return [pod for pod in serving if pod.is_ready or self.reachability.is_cut_off(pod)]

    @property
    def serving_engines(self) -> list[Engine]:
        return [engine for engine in self.engines if self.is_serving(engine)]

    def is_serving(self, engine: Engine) -> bool:
        return engine.is_whole and all(map(self.reachability.is_serving, engine.pods))

    @property
    def cut_off_roles(self) -> set[str]:
        """The roles whose Services must list pods that Kubernetes calls not ready, because of their nodes.

        A router checks each engine itself, so listing too many does no harm. The routers' Service then depends on
        the operator, so that is done only when it would otherwise list none, or is about to.
        """
        roles = {pod.role for pod in self.pods if self.reachability.is_cut_off(pod) and not pod.is_router}
        routers = self.serving_routers
        lists_none = self.reachability.kubelets_are_quiet or not any(pod.is_ready for pod in routers)
        return roles | ({routers[0].role} if routers and lists_none else set())

    @cached_property
    def engine_sets(self) -> list[EngineSet]:
        """One for each StatefulSet, oldest first."""
        oldest_first = sorted(self.stateful_sets, key=lambda each: each.metadata.creation_timestamp)
        return [self._engine_set(stateful_set) for stateful_set in oldest_first]

    def stateful_set(self, engine_set: EngineSet) -> StatefulSet | None:
        wanted = (engine_set.role, engine_set.revision)
        return next((each for each in self.stateful_sets if (each.role, each.revision) == wanted), None)

    def engines_in(self, owner: EngineSet | StatefulSet) -> list[Engine]:
        return [engine for engine in self.engines if (engine.role, engine.revision) == (owner.role, owner.revision)]

    def pods_in(self, owner: EngineSet | StatefulSet) -> list[Pod]:
        return [pod for engine in self.engines_in(owner) for pod in engine.pods]

    def conflict(self, prefill_revision: str, decode_revision: str) -> str | None:
        """Says why the engines of these revisions cannot hand KV to each other, if their identities show that."""
        prefills = self._kinds.get((Role.PREFILL, prefill_revision), {}).values()
        decodes = self._kinds.get((Role.DECODE, decode_revision), {}).values()
        conflicts = [why_cannot_pair(prefill, decode) for prefill in prefills for decode in decodes]
        return conflicts[0] if conflicts and all(conflicts) else None

    @cached_property
    def _kinds(self) -> dict[tuple[Role, str], dict[str, Identity]]:
        """For each role and revision, one identity for each of the few weights that its engines have."""
        kinds: dict[tuple[Role, str], dict[str, Identity]] = {}
        for engine, identity in self.identified():
            if len(own := kinds.setdefault((engine.role, engine.revision), {})) < MOST_WEIGHTS:
                own.setdefault(identity.weights, identity)
        return kinds

    def identified(self, key: str | None = None) -> list[tuple[Engine, Identity]]:
        """Returns the engines that have said who they are, oldest first: all, or those of one pairing key."""
        engines = sorted(self.engines, key=lambda each: (each.pods[0].metadata.creation_timestamp, each.name))
        wanted = (each for each in engines if key in (None, each.pods[0].pairing_key))
        return [(each, identity) for each in wanted if (identity := self.identities.get(each.run))]

    def zones(self, key: str) -> set[str]:
        """Returns the zones in which the endpoints of one pairing key are."""
        endpoints = (endpoint for engine in self.engines for endpoint in engine.endpoints)
        return {each.topology.zone for each in endpoints if each.pairing_key == key and each.topology.zone}

    def sets_for_rollout(self, goals: Mapping[Role, Goal]) -> list[EngineSet]:
        """Returns the engine sets, but with new engines that cannot pair marked as not ready.

        The rollout then stops no more old engines to make room for them.
        """
        if not self.conflict(goals[Role.PREFILL].revision, goals[Role.DECODE].revision):
            return self.engine_sets
        rolling = {each.role for each in self.engine_sets if each.revision != goals[each.role].revision}
        return [
            replace(each, ready=(False,) * each.replicas)
            if each.role in rolling and each.revision == goals[each.role].revision
            else each
            for each in self.engine_sets
        ]

    def connector_source(self, spec: Spec, role: Role) -> StatefulSet | None:
        """Returns the StatefulSet whose connector and pod template the role should use. None means the operator's own.

        New engines get those that their pairing key began with, so that an upgraded operator pairs no two connector
        versions. An unsafe connector is never passed on, since `forced_roll` lets no engine pair with it.
        """
        own, key = (role, revision(spec, role)), pairing_key(spec)
        same_key = (each for each in self.stateful_sets if each.pairing_key == key)
        sets = (each for each in same_key if (each.role, each.revision) == own or not each.has_unsafe_connector)
        return min(sets, key=lambda each: (not each.connector_image, (each.role, each.revision) != own), default=None)

    def _engine_set(self, owner: StatefulSet) -> EngineSet:
        engines: dict[str, Engine] = {engine.name: engine for engine in self.engines_in(owner)}
        replicas = {n: engines.pop(f"{owner.name}-{n * owner.shape.pods}", None) for n in owner.engine_numbers}
        ready = tuple(engine is not None and self.is_serving(engine) for engine in replicas.values())
        return EngineSet(
            Role(owner.role),
            owner.revision,
            owner.pairing_key,
            ready,
            stopping=sum(not all(pod.awaits_only_finalizers for pod in each.pods) for each in engines.values()),
            start=owner.engine_numbers.start,
            has_served=owner.has_served or any(ready),
            unplaced=frozenset(n for n, engine in replicas.items() if engine and not engine.is_placed),
        )
