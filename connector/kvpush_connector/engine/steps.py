"""What travels with each engine step: orders from the scheduler to every rank, and each rank's report back."""

from dataclasses import dataclass, field, replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

from kvpush_connector.engine.internals import NixlConnectorMetadata
from kvpush_connector.handoff.effects import Write
from kvpush_connector.handoff.messages import Peer

# With nothing to compute, vLLM spins through an empty step every millisecond, and sends statistics for each. A rank
# that waits within the step instead leaves that CPU to the transfer. A new request waits this long at most.
LINGER_SECONDS = 0.005
POLL_SECONDS = 0.0005  # NIXL has nothing to block on


class Orders(NixlConnectorMetadata):
    def __init__(self) -> None:
        super().__init__()
        self.may_linger = False  # the engine has nothing to do but wait for KV to move
        self.gone: list[str] = []  # engine ids
        # For prefill:
        self.connect: set[Peer] = set()
        self.writes: list[Write] = []
        # For decode, by request id:
        self.receive_from: dict[str, Peer] = {}
        self.fail: list[str] = []  # those that the ranks were told to receive
        self.refuse: list[str] = []  # those that they never were

    def receive(self, request_id: str, block_ids: Any, prefill: Peer) -> None:
        self.receive_from[request_id] = prefill
        source = {"remote_engine_id": prefill.engine_id, "remote_host": prefill.host, "remote_port": prefill.port}
        source |= {"tp_size": prefill.ranks, "remote_request_id": request_id, "remote_block_ids": ()}
        self.add_new_req_to_recv(request_id, block_ids, source)

    @property
    def is_empty(self) -> bool:
        return not (self.gone or self.connect or self.writes or self.receive_from or self.fail or self.refuse)


@dataclass(frozen=True)
class WriteResult:
    handoff: str
    number: int
    succeeded: bool
    seconds: float = 0.0
    size: int = 0
    is_first: bool = False  # on its connection

    @staticmethod
    def of_all_ranks(results: list["WriteResult"]) -> "WriteResult":
        return replace(
            results[0],
            succeeded=all(result.succeeded for result in results),
            seconds=max(result.seconds for result in results),
            size=sum(result.size for result in results),
        )


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Once aggregated, each list has one entry for each rank that said so."""

    writes: list[WriteResult] = field(default_factory=list)
    armed: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.writes + other.writes, self.armed + other.armed, self.unreachable + other.unreachable)
