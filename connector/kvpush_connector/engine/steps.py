"""What travels with each engine step: orders from the scheduler to every rank, and each rank's report back."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorWorkerMetadata

from kvpush_connector.engine.internals import NixlConnectorMetadata
from kvpush_connector.handoff.effects import Write
from kvpush_connector.handoff.messages import Peer


class Orders(NixlConnectorMetadata):
    def __init__(self) -> None:
        super().__init__()
        self.gone: list[str] = []  # engine ids
        # For prefill:
        self.connect: set[Peer] = set()
        self.writes: list[Write] = []
        # For decode, by request id:
        self.receive_from: dict[str, Peer] = {}
        self.fail: list[str] = []  # those that the ranks were told to receive
        self.refuse: list[str] = []  # those that they never were

    @property
    def is_empty(self) -> bool:
        return not (self.gone or self.connect or self.writes or self.receive_from or self.fail or self.refuse)


@dataclass(frozen=True)
class WriteResult:
    handoff: str
    succeeded: bool
    seconds: float = 0.0
    size: int = 0
    is_first: bool = False  # on its connection


@dataclass
class Report(KVConnectorWorkerMetadata):
    """Once aggregated, each list has one entry for each rank that said so."""

    writes: list[WriteResult] = field(default_factory=list)
    armed: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.writes + other.writes, self.armed + other.armed, self.unreachable + other.unreachable)
