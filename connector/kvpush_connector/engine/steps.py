"""What travels with each engine step: orders from the scheduler to every rank, and each rank's report back."""

from dataclasses import dataclass, field

from kvpush_connector.handoff.messages import Blocks, Peer

# With nothing to compute, vLLM spins through an empty step every millisecond, and sends statistics for each. A rank
# that waits within the step instead leaves that CPU to the transfer. A new request waits this long at most.
LINGER_SECONDS = 0.005
POLL_SECONDS = 0.0005  # NIXL has nothing to block on


@dataclass
class StepOrders:
    step: int = 0
    may_linger: bool = False  # the engine has nothing to do but wait for KV to move
    # The rest are for decode. Engines go by their ids, and requests by theirs.
    gone: list[str] = field(default_factory=list)
    reconnect: list[str] = field(default_factory=list)
    receive: dict[str, tuple[Peer, Blocks]] = field(default_factory=dict)
    fail: list[str] = field(default_factory=list)  # requests that the ranks were told to receive
    refuse: list[str] = field(default_factory=list)  # those that they never were

    @property
    def is_empty(self) -> bool:
        return not (self.gone or self.reconnect or self.receive or self.fail or self.refuse)


@dataclass
class StepReport:
    """What decode's ranks report, by request id. Once merged, a list has one entry for each rank that said so."""

    armed: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)

    def merge(self, other: "StepReport") -> "StepReport":
        return StepReport(self.armed + other.armed, self.unreachable + other.unreachable)
