"""What travels with each engine step: orders from the scheduler to every rank, and each rank's report back."""

from dataclasses import dataclass, field

from kvpush_connector.handoff.messages import Blocks, Peer

# With nothing to compute, vLLM spins through an empty step every millisecond, and sends statistics for each. So while
# only KV moves, the core sleeps before each step, until a request comes or the write has ended.
SLEEP_SECONDS = 0.05  # at most, in case prefill's word of that end is lost
LINGER_SECONDS = 0.005  # that a decode rank then waits for the write's notification, within its step
POLL_SECONDS = 0.0005  # NIXL has nothing to block on
STEPS_UNDER_WAY = 4  # more than vLLM has scheduled at once


@dataclass
class StepOrders:
    step: int = 0
    may_linger: bool = False  # a write has ended, and decode has nothing to do but wait for its notification
    # The rest are for decode too. Engines go by their ids, and requests by theirs.
    gone: list[str] = field(default_factory=list)
    reconnect: list[str] = field(default_factory=list)
    receive: dict[str, tuple[Peer, Blocks]] = field(default_factory=dict)
    move: dict[str, tuple[Peer, Blocks]] = field(default_factory=dict)  # likewise, by handoff. vLLM knows none of these
    fail: list[str] = field(default_factory=list)  # requests and moves that the ranks were told to receive
    refuse: list[str] = field(default_factory=list)  # those that they never were

    @property
    def is_empty(self) -> bool:
        return not (self.gone or self.reconnect or self.receive or self.move or self.fail or self.refuse)


@dataclass
class StepReport:
    """What decode's ranks report, by request id. Once merged, a list has one entry for each rank that said so."""

    armed: list[str] = field(default_factory=list)
    unreachable: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)  # the moves that have landed

    def merge(self, other: "StepReport") -> "StepReport":
        return StepReport(self.armed + other.armed, self.unreachable + other.unreachable, self.moved + other.moved)
