"""All that one plan is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvpush_connector.contract import Role
from kvpush_connector.internal_key import InternalKey
from kvpush_operator.api.resource import Inference
from kvpush_operator.engines import Engine
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.plan.gang_scheduling import GangSteps
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.repairs import DueRestart
from kvpush_operator.plan.trial import Trial
from kvpush_operator.views.nodes import Node
from kvpush_operator.views.workloads import Pins


@dataclass
class History:
    """What this leader has done for a resource, where the cluster does not show it. Only the actor writes it.

    A new leader starts with none. That can only repeat a deletion, or restart an engine sooner, within its budget.
    """

    # Whether each pod was deleted by force, by its uid. The watch reports a deletion a moment later.
    deleted: Mapping[str, bool] = field(default_factory=dict)
    evicted: Engine | None = None  # for a repair
    eviction_tried_at: str | None = None
    counts: Mapping[str, int] = field(default_factory=dict)  # see RememberCounts


@dataclass(frozen=True)
class Desired:
    """What a valid spec asks for."""

    written: Inference
    trial: Trial
    pins: Pins
    installation: Installation
    internal_key: InternalKey
    unschedulable: frozenset[Role] = frozenset()  # no node could take the new revision, even with the old engines gone
    has_scales: bool = True  # false if the cluster has no InferenceRoles

    @property
    def inference(self) -> Inference:
        """As it should run: with the counts that others have set, and with the last good revision if it must."""
        return replace(self.written, spec=self.trial.spec)


@dataclass(frozen=True)
class Inputs:
    observed: Observed
    desired: Desired | None  # none while the spec is invalid
    now: str
    history: History = field(default_factory=History)
    nodes: Mapping[str, Node | None] = field(default_factory=dict)  # of the pods that do not have their topology yet
    gang: GangSteps = field(default_factory=GangSteps)
    due_restarts: Mapping[str, DueRestart] | None = None  # by an engine's run, once this leader has read their metrics
