"""The lab's nodes and addresses. The addresses exist only inside its own network namespaces."""

from dataclasses import dataclass

from kvpush_operator.api import profiles

HUB_ADDRESS = "10.200.0.1"
POD_NETWORK = "10.244.0.0/16"
SERVICE_NETWORK = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"
SMALL_NODE_LABELS = {"kvpush.io/lab-node": "small"}
KUBELET_GROUP = 4242  # a kubelet alone runs with this group id, so that a firewall rule can pick out its traffic


@dataclass(frozen=True)
class Node:
    number: int
    name: str
    zone: str  # a letter
    instance_type: str = "p5en.48xlarge"
    cpus: int = 192
    memory_mib: int = 1_937_332 - 42_242  # allocatable, less the hugepages that the EFA driver reserves
    gpus: int = 8

    @property
    def address(self) -> str:
        return f"10.200.0.{10 + self.number}"

    @property
    def pod_network(self) -> str:
        return f"10.244.{self.number}.0/24"

    @property
    def hub_port(self) -> str:
        """The hub's end of this node's cable."""
        return f"to-{self.name}"

    @property
    def labels(self) -> dict[str, str]:
        labels = {
            profiles.INSTANCE_TYPE_LABEL: self.instance_type,
            profiles.ZONE_LABEL: f"us-west-2{self.zone}",
            profiles.ZONE_ID_LABEL: f"usw2-az{ord(self.zone) - ord('a') + 1}",
        }
        labels |= SMALL_NODE_LABELS if self.gpus == 1 else {}
        layers = [f"nn-{self.zone}", f"nn-{self.zone}-spine", f"nn-{self.name}"] if self.gpus else []
        return labels | dict(zip(profiles.NETWORK_LAYER_LABELS, layers, strict=False))

    @property
    def taints(self) -> list[dict[str, str]]:
        return [{"key": profiles.GPU_RESOURCE, "value": "true", "effect": "NoSchedule"}] if self.gpus else []

    @property
    def efas(self) -> int:
        return 2 * self.gpus

    @property
    def devices(self) -> dict[str, str]:
        return {profiles.GPU_RESOURCE: str(self.gpus), profiles.EFA_RESOURCE: str(self.efas)} if self.gpus else {}


NODES = (
    Node(1, "system", "a", "m7i.4xlarge", cpus=16, memory_mib=65_536, gpus=0),
    Node(2, "p5en-a1", "a"),
    Node(3, "p5en-a2", "a"),
    Node(4, "p5en-b1", "b"),
)
# Each is an eighth of a P5en, so that an engine of two ranks spans two. Only a cluster that asks for them has them.
SMALL_NODES = tuple(Node(4 + n, f"small-a{n}", "a", cpus=24, memory_mib=240 * 1024, gpus=1) for n in range(1, 5))
ALL_NODES = (*NODES, *SMALL_NODES)
