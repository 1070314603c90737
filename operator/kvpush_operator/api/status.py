"""The resource's status."""

from enum import StrEnum
from typing import Literal

from kvpush_connector.contract import Stage
from kvpush_operator.api.base import Part
from kvpush_operator.api.rollout import Revision, RolloutStatus


class Condition(Part):
    type: str
    """Ready, Progressing, Degraded or TransferHealthy. Reconciling and Stalled, for Flux, appear only while true."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause and the next step, for people."""
    observed_generation: int | None = None
    """The generation of the resource that this describes."""
    last_transition_time: str | None = None
    """When the status last changed."""


class RoleStatus(Part):
    desired: int
    """Engines asked for."""
    ready: int
    """Engines that can serve, of any revision."""
    updated: int
    """Engines that can serve, and have the current revision."""
    summary: str
    """Ready over desired, for `kubectl get`."""
    selector: str
    """The label selector of this role's pods."""
    revision: str
    """The revision that the spec asks for."""
    pods_per_engine: int | None = None
    """Set if the spec asks for engines of several pods."""
    ready_endpoints: int | None = None
    """The endpoints of the ready engines. Set if some engine has, or is to have, more than one."""


class PairingStatus(Part):
    plan_version: int
    """Rises with each change to the pairs' weights or states. `kvpush status` shows them all."""
    pairs: int
    """Pairs that routers may use."""
    active: int
    """Those of them that have a weight. The rest are spare, slow or failing."""
    slow: int
    """Those that are measurably slower than the rest."""
    failing: int
    """Those whose handoffs fail."""


class Wakefulness(StrEnum):
    AWAKE = "Awake"
    ASLEEP = "Asleep"
    WAKING = "Waking"


class AutoscalingStatus(Part):
    state: Wakefulness | None = None
    """With idleSecondsToZero: Awake, Asleep with no engines, or Waking until both roles serve again."""
    prefill: int | None = None
    """The prefill engines that the autoscaler wants while awake. A restarted operator goes on from here."""
    decode: int | None = None
    """The same for decode."""
    message: str | None = None
    """Why it last changed something."""
    limit: str | None = None
    """What keeps it from meeting the load or the objectives, if anything does."""


class MovedWorkStatus(Part):
    to_decode_percent: int
    """Requests that decode served whole, because prefill was busy."""
    to_prefill_percent: int
    """Requests that prefill served whole, because decode was busy."""
    stand_in_percent: int = 0
    """Requests for which one decode engine did prefill's job, and pushed the KV to another."""
    late_percent: int
    """The same as measured.latePercent."""


class EngineStatus(Part):
    name: str
    """The engine's first pod. The figures need KVPush, and are over all of its endpoints."""
    step_milliseconds: float | None = None
    """How long a step takes, with its present streams and no prompt. It is unset until there were 64 such steps."""
    streams: int | None = None
    """Answers that it is writing."""
    cache_use_percent: int | None = None
    """The share of its KV cache that running requests hold."""
    cache_hit_percent: int | None = None
    """The share of its latest prompts' tokens that it found cached. Those whose KV it received do not count."""


class MeasuredStatus(Part):
    requests: int = 0
    """Requests to generate that ended in the last minute. Those invalid, over a quota or left early do not count."""
    good_percent: int = 0
    """Those that were served, within the objectives if there are any."""
    late_percent: int = 0
    """Those that missed an objective, even if their clients then left."""
    shed_percent: int = 0
    """Those that got 429 for want of room."""
    failed_percent: int = 0
    """Those that got a 5xx, or whose streams broke."""
    reused_percent: int = 0
    """Of the prompt tokens that had been sent before: those that were cached where they were needed."""
    moved_percent: int = 0
    """Those that were moved from another engine's cache."""
    recomputed_percent: int = 0
    """Those that were computed again."""
    engines: list[EngineStatus] = []
    """The engines that serve."""


class Restart(Part):
    pod: str
    """The engine's or router's pod."""
    at: str
    """When it ended, or was evicted."""
    reason: str
    """Crashed, Evicted, NodeLost, or the reason for which kvpush restarted it."""
    cause: str
    """What happened, for people."""


class RestartsStatus(Part):
    count: int = 0
    """Crashes and restarts since the resource was created. Rollouts, scaling and node drains do not count."""
    latest: list[Restart] = []
    """The latest of them, newest first."""


class ModelStatus(Part):
    uri: str
    """The model.uri that the commit is of."""
    revision: str | None = None
    """The model.revision that it was resolved from."""
    commit: str
    """The hub commit that every engine loads, until model.uri or model.revision changes."""


class StartingPod(Part):
    pod: str
    """An engine's pod."""
    stage: Stage
    """Scheduling, Image, Weights, Compiling or Warming."""
    percent: int | None = None
    """Of the weights, that are in the pod. It is unset for those that stream from S3."""


class AdapterStatus(Part):
    name: str
    """Its name in model.adapters."""
    origin: str
    """A hash of its uri and revision."""
    commit: str | None = None
    """For one on the hub: the commit that every engine loads, until its uri or revision changes."""
    version: str | None = None
    """A hash of its files."""
    loaded: int = 0
    """The engines that serve it."""
    problem: str | None = None
    """Why some engine does not."""


class Notice(Part):
    reason: str
    """ConnectorOutOfDate, DoubtfulSetting, ObjectivesMissed, RestartDue or SlowEngine."""
    message: str
    """What it is, and what to do."""


class Status(Part):
    observed_generation: int | None = None
    """The generation of the resource that this status describes."""
    conditions: list[Condition] = []
    """Whether requests are served, a change is under way, something needs attention, and KV travels as it should."""
    has_served: bool | None = None
    """True if it has been Ready since it was created or resumed. From then on, not being Ready is an outage."""
    prefill: RoleStatus | None = None
    """The prefill engines."""
    decode: RoleStatus | None = None
    """The decode engines."""
    endpoint: str | None = None
    """The API's address inside the cluster."""
    zone: str | None = None
    """The zone that the engines run in."""
    pairing_key: str | None = None
    """A hash of what prefill and decode must share. Only engines with equal keys are paired."""
    pairing: PairingStatus | None = None
    """A summary of the pairing plan."""
    autoscaling: AutoscalingStatus | None = None
    """What the autoscaler has decided."""
    moved_work: MovedWorkStatus | None = None
    """With objectives: how the last minute's requests were placed."""
    measured: MeasuredStatus | None = None
    """How requests have ended, and how each engine is doing. It is renewed once a minute."""
    restarts: RestartsStatus | None = None
    """Crashes and restarts, with their causes."""
    notices: list[Notice] | None = None
    """What is worth knowing, though the resource is not Degraded by it."""
    model: ModelStatus | None = None
    """For a model on the hub: the commit that the resource began with."""
    rollout: RolloutStatus | None = None
    """How far the spec's revision has got."""
    revisions: list[Revision] | None = None
    """The latest revisions, oldest first. `kvpush rollout history` shows them."""
    starting: list[StartingPod] | None = None
    """Where the first few pods that are starting have got to."""
    adapters: list[AdapterStatus] | None = None
    """Each of model.adapters."""
    operator_lease: str | None = None
    """The namespace and name of the operator's Lease. This status is current only while that is being renewed."""

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def holds(self, type: str) -> bool:
        return any(condition.type == type and condition.status == "True" for condition in self.conditions)
