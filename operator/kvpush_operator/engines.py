"""Groups a resource's pods into engines, and says which endpoints each engine has.

Rollouts, budgets and the status count engines. Pairing and the handoff deal in endpoints. A StatefulSet has no notion
of either: an engine of N pods is N consecutive ordinals, starting at a multiple of N.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvpush_common import labels
from kvpush_connector.contract import EndpointName, EngineName, Role, Topology
from kvpush_connector.shape import Shape
from kvpush_operator.views.pods import Pod

EngineKey = tuple[str, str]  # its namespace and its name


@dataclass(frozen=True)
class Endpoint:
    """One vLLM scheduler, with its own cache. Two are equal if what was measured of one holds for the other."""

    name: EndpointName
    role: Role
    pairing_key: str = ""
    topology: Topology = field(default_factory=Topology)
    ranks: int = 1  # in each stage
    url: str | None = field(default=None, compare=False)
    stages: int = 1
    has_siblings: bool = False  # in a data-parallel engine
    pod: str = ""
    port: int = labels.HTTP_PORT


@dataclass(frozen=True)
class Engine:
    """One replica of a role: the pods that start, roll and fail together."""

    pods: tuple[Pod, ...]  # those that exist, in the order of their places

    @property
    def shape(self) -> Shape:
        return self.pods[0].shape

    @property
    def name(self) -> EngineName:
        """The name of its first pod, whether or not that exists."""
        return EngineName(self.shape.locate(self.pods[0].name)[0])

    @property
    def key(self) -> EngineKey:
        return self.pods[0].metadata.namespace, self.name

    @property
    def uid(self) -> str:
        """Changes when any of the engine's pods is replaced, which its name does not."""
        return "+".join(pod.uid for pod in self.pods)

    @property
    def run(self) -> str:
        """Also changes when one of its containers restarts, which may then load other weights."""
        return f"{self.uid}+{sum(each.restart_count for pod in self.pods for each in pod.status.container_statuses)}"

    @property
    def zone(self) -> str | None:
        return next((place.zone for pod in self.pods if (place := pod.topology)), None)

    @property
    def priority(self) -> int:
        return self.pods[0].spec.priority

    @property
    def role(self) -> Role:
        return Role(self.pods[0].role)

    @property
    def revision(self) -> str:
        return self.pods[0].revision

    @property
    def gpus(self) -> int:
        """One for each rank, unless its pods ask for another number."""
        return self.shape.pods * (self.pods[0].gpus or self.shape.pod_ranks)

    @property
    def is_whole(self) -> bool:
        """Whether all of its pods exist."""
        return len(self.pods) == self.shape.pods

    @property
    def is_placed(self) -> bool:
        """Whether the scheduler has given it all of its nodes, and so its GPUs."""
        return self.is_whole and all(pod.spec.node_name for pod in self.pods)

    @property
    def has_started(self) -> bool:
        return self.is_whole and all(pod.has_started for pod in self.pods)

    @property
    def endpoints(self) -> list[Endpoint]:
        """Those in the pods that exist."""
        return [endpoint for pod in self.pods for endpoint in _endpoints_in(pod)]


def _endpoints_in(pod: Pod) -> list[Endpoint]:
    shape, topology = pod.shape, pod.topology or Topology()
    _, place = shape.locate(pod.name)

    def endpoint(port: int, data_rank: int) -> Endpoint:
        name, sizes = shape.endpoint_name(pod.name, data_rank), (shape.pipeline, shape.data > 1)
        return Endpoint(
            name, Role(pod.role), pod.pairing_key, topology, shape.tensor, pod.url_at(port), *sizes, pod.name, port
        )

    data_ranks = () if shape.is_headless(place) else shape.data_ranks_in(place)
    return [endpoint(port, data_rank) for port, data_rank in enumerate(data_ranks, labels.HTTP_PORT)]


def engines_of(pods: Iterable[Pod]) -> list[Engine]:
    """Leaves out the routers' pods."""
    grouped: defaultdict[EngineKey, dict[int, Pod]] = defaultdict(dict)
    for pod in pods:
        if pod.role in tuple(Role):
            engine, place = pod.shape.locate(pod.name)
            grouped[pod.metadata.namespace, engine][place] = pod
    return [Engine(tuple(places[place] for place in sorted(places))) for places in grouped.values()]


def endpoints_of(pods: Iterable[Pod]) -> list[Endpoint]:
    """Returns the endpoints of the engines that have all their pods among these."""
    return [endpoint for engine in engines_of(pods) if engine.is_whole for endpoint in engine.endpoints]
