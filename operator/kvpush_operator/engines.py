"""Groups a resource's pods into engines, and says which endpoints each engine has.

Rollouts, budgets and the status count engines. Pairing and the handoff deal in endpoints. An engine has one pod and one
endpoint, and this module is the place that knows so.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvpush_connector.contract import EndpointName, EngineName, Role, Topology
from kvpush_operator.views.pods import Pod


@dataclass(frozen=True)
class Endpoint:
    """One vLLM scheduler, with its own cache. Two are equal if what was measured of one holds for the other."""

    name: EndpointName
    role: Role
    pairing_key: str = ""
    topology: Topology = field(default_factory=Topology)
    ranks: int = 1
    url: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Engine:
    """One replica of a role: the pods that start, roll and fail together."""

    pods: tuple[Pod, ...]  # the first gives the engine its name, and serves HTTP

    @property
    def name(self) -> EngineName:
        return EngineName(self.pods[0].name)

    @property
    def uid(self) -> str:
        """Changes when the engine's pods are replaced, which its name does not."""
        return self.pods[0].uid

    @property
    def role(self) -> Role:
        return Role(self.pods[0].role)

    @property
    def revision(self) -> str:
        return self.pods[0].revision

    @property
    def is_placed(self) -> bool:
        """Whether the scheduler has given it a node, and so GPUs."""
        return any(pod.spec.node_name for pod in self.pods)

    @property
    def has_started(self) -> bool:
        return all(pod.has_started for pod in self.pods)

    @property
    def endpoints(self) -> list[Endpoint]:
        pod = self.pods[0]
        topology = pod.topology or Topology()
        return [Endpoint(EndpointName(self.name), self.role, pod.pairing_key, topology, pod.ranks, pod.url)]


def engines_of(pods: Iterable[Pod]) -> list[Engine]:
    """Leaves out the routers' pods."""
    return [Engine((pod,)) for pod in pods if pod.role in tuple(Role)]


def endpoints_of(pods: Iterable[Pod]) -> list[Endpoint]:
    return [endpoint for engine in engines_of(pods) for endpoint in engine.endpoints]
