"""What the scheduler asks of the part that runs one kind of leg: prefill's, decode's, or a move's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from kvpush_connector.contract import Progress
from kvpush_connector.engine.steps import StepOrders
from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import Effect
from kvpush_connector.handoff.messages import Message, Peer
from kvpush_connector.handoff.prefill import PrefillSide
from kvpush_connector.transfer_params import TransferParams
from kvpush_connector.vllm_adapter.protocols import AllocatedBlocks, BlockIds
from kvpush_connector.vllm_adapter.request import Request


class LegScheduler(ABC):
    """Its methods are called for every request of the endpoint, and it ignores those that are not its legs."""

    side: PrefillSide | DecodeSide

    # vLLM's thread calls these, without the scheduler's lock.

    def cache_bound(self) -> None:
        return

    @abstractmethod
    def takes(self, params: TransferParams) -> bool:
        """Whether a request with these is its leg."""

    @abstractmethod
    def add_request(self, request: Request, params: TransferParams) -> None: ...

    @abstractmethod
    def tokens_to_receive(self, request: Request, cached_tokens: int) -> int | None:
        """Returns None if the request must wait, with no blocks."""

    @abstractmethod
    def blocks_allocated(self, request: Request, blocks: AllocatedBlocks, tokens_to_receive: int) -> None: ...

    @abstractmethod
    def finish_request(self, request: Request, block_ids: BlockIds) -> dict[str, object] | None:
        """Returns the transfer parameters for the response."""

    @abstractmethod
    def before_step(self) -> None:
        """Runs just before a step's orders are taken, and may sleep if there is nothing to compute."""

    @abstractmethod
    def step_ordered(self, orders: StepOrders, scheduled: Mapping[str, int]) -> None: ...

    # Any thread calls these, with the lock.

    @abstractmethod
    def carry_out(self, effect: Effect) -> None:
        """Carries out the effects that only this kind of leg has."""

    @abstractmethod
    def forget_peer(self, engine_id: str) -> None:
        """Tells the ranks that a peer is gone."""

    @abstractmethod
    def release(self, handoff: str, now: float) -> bool:
        """Calls a handoff off, and returns whether it was this part's."""

    @abstractmethod
    def progress(self, handoff: str, now: float) -> Progress: ...

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        self.side.receive(sender, message, now)  # each side has its own kinds of message

    def has_work(self, now: float) -> bool:
        """Whether the engine must keep taking steps, and so may not end yet."""
        return self.side.is_busy(now)

    def cut_off_from(self, now: float) -> tuple[str, ...]:
        return ()

    def tick(self, now: float) -> None:
        self.side.tick(now)

    def needs_a_step(self) -> bool:
        return False

    def stuck_seconds(self, now: float) -> float | None:
        return None
