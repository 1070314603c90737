"""The view of a pod, whether an engine's or a router's."""

from datetime import datetime

import msgspec

from kvpush_common import labels, node_rules
from kvpush_common.urls import http_url
from kvpush_connector.contract import ContainerEnded, Topology
from kvpush_operator.api.profiles import EFA_RESOURCE, GPU_RESOURCE
from kvpush_operator.api.rules import ENGINE_CONTAINER, ROUTER_CONTAINER
from kvpush_operator.views.base import Condition, Object, View, small_number
from kvpush_operator.views.nodes import Node


class Waiting(View, frozen=True):
    reason: str = ""
    message: str = ""


class Running(View, frozen=True):
    started_at: str | None = None


class Terminated(View, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    finished_at: str | None = None  # none if the kubelet only lost track of the container


class ContainerState(View, frozen=True):
    waiting: Waiting | None = None
    running: Running | None = None
    terminated: Terminated | None = None


class ContainerStatus(View, frozen=True):
    name: str
    image: str = ""
    ready: bool = False
    started: bool = False  # it has passed its startup probe
    restart_count: int = 0
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class Resources(View, frozen=True):
    limits: dict[str, str] = {}


class Port(View, frozen=True):
    name: str = ""


class Container(View, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    ports: tuple[Port, ...] = ()


class Toleration(View, frozen=True, omit_defaults=True):
    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None
    toleration_seconds: int | None = None


class SchedulingGate(View, frozen=True):
    name: str


class NodeAffinity(View, frozen=True):
    required_during_scheduling_ignored_during_execution: dict[str, object] | None = None
    preferred_during_scheduling_ignored_during_execution: tuple[dict[str, object], ...] = ()


class Affinity(View, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


class PodSpec(View, frozen=True):
    node_name: str | None = None
    priority: int = 0
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    containers: tuple[Container, ...] = ()
    scheduling_gates: tuple[SchedulingGate, ...] = ()
    affinity: Affinity = Affinity()


class PodStatus(View, frozen=True):
    phase: str = ""
    pod_ip: str | None = msgspec.field(default=None, name="podIP")
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def is_ready(self) -> bool:
        """Whether it is Ready and not terminating."""
        return not self.is_terminating and any((c.type, c.status) == ("Ready", "True") for c in self.status.conditions)

    @property
    def is_router(self) -> bool:
        return self.role == labels.ROUTER_ROLE

    @property
    def readiness_changed_at(self) -> str:
        changes = (each.last_transition_time for each in self.status.conditions if each.type == "Ready")
        return next(changes, None) or self.metadata.creation_timestamp

    @property
    def is_gated(self) -> bool:
        """Whether it waits for the operator to let it be scheduled."""
        return any(gate.name == labels.GATE for gate in self.spec.scheduling_gates)

    @property
    def unschedulable_since(self) -> str | None:
        refusals = (each for each in self.status.conditions if each.reason == "Unschedulable")
        return next((each.last_transition_time or self.metadata.creation_timestamp for each in refusals), None)

    @property
    def gpus(self) -> int:
        return self._devices(GPU_RESOURCE)

    @property
    def has_efas(self) -> bool:
        return bool(self._devices(EFA_RESOURCE))

    def _devices(self, resource: str) -> int:
        counts = (container.resources.limits.get(resource, "") for container in self.spec.containers)
        return sum(map(small_number, counts))

    def may_run_on(self, node: Node) -> bool:
        """Goes by its selector, node affinity and tolerations, and not by the room that is left there."""
        spec, manifest = msgspec.to_builtins(self.spec), msgspec.to_builtins(node)
        return not node.is_unreachable and node_rules.selects(spec, manifest) and node_rules.admits(manifest, spec)

    @property
    def waits_for_room(self) -> bool:
        """Whether the scheduler says that some node would take it, if other pods did not hold its GPUs or memory."""
        refusals = (each.message for each in self.status.conditions if each.reason == "Unschedulable")
        return not self.is_terminating and any("Insufficient " in message for message in refusals)

    @property
    def is_loading(self) -> bool:
        """Whether a container runs and is not ready yet. Whatever ended its last run may have been cured."""
        return any(each.state.running and not each.ready for each in self.all_statuses)

    @property
    def all_statuses(self) -> tuple[ContainerStatus, ...]:
        """Those of its init containers, and then of its others."""
        return (*self.status.init_container_statuses, *self.status.container_statuses)

    @property
    def has_started(self) -> bool:
        """Whether its vLLM has passed the startup probe. It may have stopped being ready since."""
        return bool((own := self.engine_container) and own.started)

    @property
    def engine_container(self) -> ContainerStatus | None:
        return next((each for each in self.status.container_statuses if each.name == ENGINE_CONTAINER), None)

    @property
    def crashes(self) -> int:
        """How often its vLLM has ended."""
        own = self.engine_container
        return (
            own.restart_count + bool(not own.state.running and (own.state.terminated or own.last_state.terminated))
            if own
            else 0
        )

    @property
    def is_starting(self) -> bool:
        """Whether it is an engine's pod that is on its way to serving."""
        return not (self.is_router or self.is_ready or self.is_terminating or self.has_started)

    @property
    def has_file_server(self) -> bool:
        return any(port.name == labels.FILES_PORT_NAME for each in self.spec.containers for port in each.ports)

    @property
    def loading_since(self) -> str | None:
        """When its vLLM began, if that is starting for the first time."""
        if (own := self.engine_container) is None or own.started or own.restart_count or self.is_terminating:
            return None
        return own.state.running.started_at if own.state.running else None

    @property
    def http_port(self) -> int:
        """Where it speaks plain HTTP."""
        ports = (port.name for each in self.spec.containers if each.name == ROUTER_CONTAINER for port in each.ports)
        has_tls = self.is_router and labels.HTTPS_PORT_NAME in ports
        return labels.MONITORING_PORT if has_tls else labels.HTTP_PORT

    @property
    def url(self) -> str | None:
        return self.url_at(self.http_port)

    def url_at(self, port: int) -> str | None:
        return None if self.status.pod_ip is None else http_url(self.status.pod_ip, port)

    @property
    def topology(self) -> Topology | None:
        """Where its node is, once the operator has copied that into an annotation."""
        try:
            return msgspec.json.decode(self.annotation(labels.TOPOLOGY_ANNOTATION), type=Topology)
        except (msgspec.DecodeError, RecursionError):
            return None

    def engine_exits(self) -> list[ContainerEnded]:
        """Lists the ends of its vLLM container that a kubelet has seen. A pod deleted by force may still be running."""
        return [
            ContainerEnded(self.uid, datetime.fromisoformat(state.terminated.finished_at).timestamp())
            for container in self.status.container_statuses
            for state in (container.state, container.last_state)
            if container.name == ENGINE_CONTAINER and state.terminated and state.terminated.finished_at
        ]
