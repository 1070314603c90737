"""Works out the `vllm serve` processes of one pod, once the engine's pods have met.

Each data-parallel rank is a server of its own, which vLLM calls external load balancing. That gives every endpoint an
address, an identity and metrics.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvpush_connector import contract
from kvpush_connector.group.group_status import Report
from kvpush_connector.shape import Shape

# How far each of an engine's other ports is above the supervisor's.
DATA_PARALLEL_PORT, TORCH_PORT, RANK_CHANNEL_PORTS = 1, 2, 3


@dataclass(frozen=True)
class Server:
    name: str
    port: int | None  # none for a headless one
    flags: list[str]
    env: dict[str, str]


def plan_servers(shape: Shape, pods: Sequence[Report], place: int, http_port: int, group_port: int) -> list[Server]:
    first, own, is_headless = pods[0], pods[place], shape.is_headless(place)
    # vLLM's ranks tell each other this address, and vLLM would guess it from the default route.
    env = {"VLLM_HOST_IP": own.address, contract.GROUP_NAME_VARIABLE: first.pod}
    shared = ["--headless"] if is_headless else []
    if shape.endpoint_pods > 1:
        shared += [f"--nnodes={shape.pods}", f"--node-rank={place}", f"--master-addr={first.address}"]
        shared += [f"--master-port={group_port + TORCH_PORT}"]
        spanned = pods[place - place % shape.endpoint_pods :][: shape.endpoint_pods]
        addresses, uids = (tuple(pod.address for pod in spanned), tuple(pod.uid for pod in spanned))
        env[contract.SPAN_VARIABLE] = contract.Span(addresses, uids, group_port + RANK_CHANNEL_PORTS).to_json()

    def server(number: int, data_rank: int) -> Server:
        flags = [*shared, f"--port={http_port + number}"]
        if shape.data > 1:
            flags += [f"--data-parallel-rank={data_rank}", f"--data-parallel-address={first.address}"]
            flags += [f"--data-parallel-rpc-port={group_port + DATA_PARALLEL_PORT}"]
        if shape.pod_endpoints > 1:
            # Not CUDA_VISIBLE_DEVICES, which would hide the GPUs that a rank reaches over NVLink.
            gpus = range(number * shape.endpoint_ranks, (number + 1) * shape.endpoint_ranks)
            flags.append(f"--device-ids={','.join(map(str, gpus))}")
        return Server(shape.endpoint_name(own.pod, data_rank), None if is_headless else http_port + number, flags, env)

    return [server(*numbers) for numbers in enumerate(shape.data_ranks_in(place))]
