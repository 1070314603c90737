"""The hardware profiles: one row of data for each kind of node."""

from dataclasses import dataclass
from enum import StrEnum

NODE_GPUS = 8  # on every kind of AWS node here
GPU_RESOURCE = "nvidia.com/gpu"
EFA_RESOURCE = "vpc.amazonaws.com/efa"
INSTANCE_TYPE_LABEL = "node.kubernetes.io/instance-type"
ZONE_LABEL = "topology.kubernetes.io/zone"
ZONE_ID_LABEL = "topology.k8s.aws/zone-id"
NETWORK_LAYER_LABELS = tuple(f"topology.k8s.aws/network-node-layer-{layer}" for layer in (1, 2, 3, 4))


class Backend(StrEnum):
    LIBFABRIC = "LIBFABRIC"
    UCX = "UCX"


class ProfileName(StrEnum):
    P5EN = "p5en"
    P5 = "p5"
    P5E = "p5e"
    P6_B200 = "p6-b200"
    P6_B300 = "p6-b300"
    GPU = "gpu"
    CPU = "cpu"


@dataclass(frozen=True)
class Profile:
    """One kind of node. Its requests are for each rank, that is, for each GPU."""

    instance_type: str | None = None
    has_gpus: bool = True
    efas: int = 0
    cpus: int = 0
    memory_gib: int = 0
    shared_memory_gib: int = 8
    network_layers: int = 0
    backend: Backend = Backend.UCX
    gigabits: int = 0  # of network


def _aws(instance_type: str, efas: int, memory_gib: int = 224, network_layers: int = 3, gigabits: int = 400) -> Profile:
    # Eight ranks take 176 of 192 CPUs and 1,792 of 2,048 GiB. The rest is for the kubelet, the 41 GiB of hugepages
    # that the EFA driver reserves, DaemonSets and routers.
    return Profile(instance_type, True, efas, 22, memory_gib, 8, network_layers, Backend.LIBFABRIC, gigabits)


PROFILES = {
    ProfileName.P5EN: _aws("p5en.48xlarge", efas=2),
    ProfileName.P5: _aws("p5.48xlarge", efas=4),
    ProfileName.P5E: _aws("p5e.48xlarge", efas=4),
    ProfileName.P6_B200: _aws("p6-b200.48xlarge", efas=1, network_layers=4),
    ProfileName.P6_B300: _aws("p6-b300.48xlarge", efas=2, memory_gib=448, network_layers=4, gigabits=800),
    ProfileName.GPU: Profile(),
    ProfileName.CPU: Profile(has_gpus=False, shared_memory_gib=1),
}

BACKEND_ENVIRONMENT = {
    Backend.LIBFABRIC: {
        "FI_PROVIDER": "efa",  # or a missing EFA silently becomes TCP
        "FI_EFA_USE_HUGE_PAGE": "0",  # the pods request none
        "FI_EFA_ENABLE_SHM_TRANSFER": "0",  # two pods on a node do not share /dev/shm
        "NIXL_LOG_LEVEL": "INFO",  # the level at which NIXL names the provider that it chose
    },
    Backend.UCX: {},
}
# For an engine whose ranks are on several nodes. docs/big-models.md gives the sources; neither has run on EFA here.
ACROSS_EFA_ENVIRONMENT = {"NCCL_NET": "Libfabric"}  # or an image without aws-ofi-nccl silently uses TCP
EXPERTS_ACROSS_EFA_ENVIRONMENT = {"NCCL_GIN_TYPE": "2"}  # the CPU proxy, by which --all2all-backend=deepep_v2 uses EFA
