"""The view of a pod, whether an engine's or a router's."""

from datetime import datetime

import msgspec

from kvpush_common import labels
from kvpush_connector.contract import ContainerEnded, Topology
from kvpush_operator.api.rules import ENGINE_CONTAINER
from kvpush_operator.views.base import Condition, Object, View


class Waiting(View, frozen=True):
    reason: str = ""
    message: str = ""


class Running(View, frozen=True):
    pass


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


class Container(View, frozen=True):
    resources: Resources = Resources()


class Toleration(View, frozen=True, omit_defaults=True):
    key: str | None = None
    operator: str | None = None
    value: str | None = None
    effect: str | None = None
    toleration_seconds: int | None = None


class PodSpec(View, frozen=True):
    node_name: str | None = None
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    containers: tuple[Container, ...] = ()


class PodStatus(View, frozen=True):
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
    def unready_since(self) -> str:
        changes = (each.last_transition_time for each in self.status.conditions if each.type == "Ready")
        return next(changes, None) or self.metadata.creation_timestamp

    @property
    def waits_for_room(self) -> bool:
        """Whether the scheduler says that some node would take it, if other pods did not hold its GPUs or memory."""
        refusals = (each.message for each in self.status.conditions if each.reason == "Unschedulable")
        return not self.is_terminating and any("Insufficient " in message for message in refusals)

    @property
    def is_loading(self) -> bool:
        """Whether a container runs and is not ready yet. Whatever ended its last run may have been cured."""
        containers = (*self.status.init_container_statuses, *self.status.container_statuses)
        return any(each.state.running and not each.ready for each in containers)

    @property
    def has_started(self) -> bool:
        """Whether its vLLM has passed the startup probe. It may have stopped being ready since."""
        return any(each.name == ENGINE_CONTAINER and each.started for each in self.status.container_statuses)

    @property
    def url(self) -> str | None:
        if (address := self.status.pod_ip) is None:
            return None
        return f"http://[{address}]:{labels.HTTP_PORT}" if ":" in address else f"http://{address}:{labels.HTTP_PORT}"

    @property
    def ranks(self) -> int:
        ranks = self.metadata.annotations.get(labels.RANKS_ANNOTATION, "")
        return max(1, int(ranks)) if ranks.isdecimal() else 1

    @property
    def topology(self) -> Topology | None:
        """Where its node is, once the operator has copied that into an annotation."""
        try:
            return msgspec.json.decode(self.metadata.annotations[labels.TOPOLOGY_ANNOTATION], type=Topology)
        except (KeyError, msgspec.DecodeError):
            return None

    def engine_exits(self) -> list[ContainerEnded]:
        """Lists the ends of its vLLM container that a kubelet has seen. A pod deleted by force may still be running."""
        return [
            ContainerEnded(self.uid, datetime.fromisoformat(state.terminated.finished_at).timestamp())
            for container in self.status.container_statuses
            for state in (container.state, container.last_state)
            if container.name == ENGINE_CONTAINER and state.terminated and state.terminated.finished_at
        ]
