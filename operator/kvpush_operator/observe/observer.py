"""Gathers what is known of one resource, from the cache, the last polls, and a few reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kvpush_common.kinds import Manifest
from kvpush_operator.api.resource import read_status
from kvpush_operator.api.status import AutoscalingStatus
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.gang_loop import GangLoop
from kvpush_operator.observe.nodes import Nodes
from kvpush_operator.observe.poller import Poller
from kvpush_operator.observe.reachability_check import ReachabilityCheck
from kvpush_operator.observe.specs import Specs
from kvpush_operator.plan.findings import Findings
from kvpush_operator.plan.inputs import Desired, History, Inputs
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.pod_upkeep import lacks_topology
from kvpush_operator.plan.repairs import DueRestart


@dataclass
class Observer:
    cache: Cache
    nodes: Nodes
    poller: Poller
    reachability: ReachabilityCheck
    gang: GangLoop
    reconcile: Callable[[Key], None]
    specs: Specs = field(default_factory=Specs)
    _due_restarts: dict[Key, Mapping[str, DueRestart]] = field(default_factory=dict)
    _findings: dict[Key, Findings] = field(default_factory=dict)

    async def observe(self, key: Key, resource: Manifest) -> Observed:
        await self.reachability.refresh(key, resource)
        observed = self.last_seen(key, resource)
        return replace(observed, identities=await self.poller.identities(key, observed.serving_engines))

    def last_seen(self, key: Key, resource: Manifest) -> Observed:
        """Is `observe` with no reads."""
        status = read_status(resource)
        return replace(
            self.cache.observe(key, resource["metadata"]["uid"]),
            reachability=self.reachability.last(key),
            identities=self.poller.last_identities(key),
            autoscaling=status.autoscaling or AutoscalingStatus(),
            revisions=status.revisions or (),
            adapters=status.adapters or (),
            findings=self.findings(key),
        )

    async def inputs(self, key: Key, observed: Observed, desired: Desired | None, now: str, history: History) -> Inputs:
        nodes = await self.nodes.read({pod.spec.node_name or "" for pod in filter(lacks_topology, observed.pods)})
        return Inputs(observed, desired, now, history, nodes, self.gang.steps_for(key), self._due_restarts.get(key))

    def learn_due_restarts(self, key: Key, due: Mapping[str, DueRestart]) -> None:
        """They come from the engines' metrics, which the pairing round reads anyway."""
        if due != self._due_restarts.get(key):
            self._due_restarts[key] = due
            self.reconcile(key)

    def findings(self, key: Key) -> Findings:
        return self._findings.get(key) or Findings()

    def learn(self, key: Key, findings: Findings) -> None:
        if findings != self.findings(key) and self.cache.resource(key):
            self._findings[key] = findings
            self.reconcile(key)

    def forget(self, key: Key) -> None:
        self.specs.forget(key)
        self.poller.forget(key)
        self.reachability.forget(key)
        self._due_restarts.pop(key, None)
        self._findings.pop(key, None)
