"""Finds and pins the cached prefixes that other endpoints ask for. Prefill's state machine then pushes them."""

from collections.abc import Callable
from dataclasses import dataclass

from kvpush_connector.engine.scheduler import HandoffScheduler
from kvpush_connector.handoff.effects import Send, Unpin
from kvpush_connector.handoff.messages import Ask, Blocks, Found, Outcome, Peer, Prompt, Ranges
from kvpush_connector.handoff.moves import describe_move, is_move, length_of
from kvpush_connector.handoff.prefill import PrefillSide


@dataclass
class Loan:
    borrower: Peer
    ask: Ask
    ranges: Ranges | None = None  # set once it has been looked up
    blocks: Blocks = ()  # pinned, until the state machine has them
    ready_at_step: int = 0
    is_offered: bool = False


class Lender:
    """Call each method within one of the scheduler's events."""

    def __init__(self, shared: HandoffScheduler, side: PrefillSide, on_offer: Callable[[str], None]) -> None:
        self._shared, self._core, self._side, self._on_offer = shared, shared.core, side, on_offer
        self.loans: dict[str, Loan] = {}  # by handoff

    def asked(self, borrower: Peer, ask: Ask) -> None:
        if not (self._core.moves_prefixes and is_move(ask.handoff)):
            self._side.effects.append(Send(borrower, Found(ask.handoff, ())))
        elif (loan := self.loans.setdefault(ask.handoff, Loan(borrower, ask))).is_offered and loan.ranges:
            self._side.effects.append(Send(loan.borrower, Found(ask.handoff, loan.ranges)))

    def needs_a_step(self) -> bool:
        return any(not loan.is_offered for loan in self.loans.values())

    def before_step(self, now: float) -> None:
        """Runs in vLLM's thread, which alone may touch the cache."""
        step, cache = self._shared.orders.step, self._core.prefixes
        for handoff, loan in [(handoff, loan) for handoff, loan in self.loans.items() if not loan.is_offered]:
            if loan.ranges is None:
                hit = cache.find(loan.ask.hashes, loan.ask.first)
                loan.ranges, loan.blocks = hit.ranges, self._core.pin(hit.blocks)
                # vLLM caches a block as it schedules the step that will compute it.
                loan.ready_at_step = step + self._core.steps_at_once * hit.is_in_use
            if step >= loan.ready_at_step:
                self._offer(handoff, loan, describe_move(loan.ask.hashes, loan.ranges, cache.block_tokens), now)

    def ended(self, handoff: str, outcome: Outcome) -> None:
        if (loan := self.loans.get(handoff)) and loan.is_offered:
            del self.loans[handoff]
            if outcome is Outcome.WRITTEN:
                self._shared.give_up_copy(loan.ask.conversation)

    def _offer(self, handoff: str, loan: Loan, prompt: Prompt, now: float) -> None:
        assert loan.ranges is not None
        if length_of(loan.ranges) and self._side.request_arrived(handoff, prompt, (), now):
            loan.is_offered = True
            self._on_offer(handoff)
            self._side.request_finished(handoff, loan.blocks, now)
            self._side.effects.append(Send(loan.borrower, Found(handoff, loan.ranges)))
        else:  # it has nothing that the borrower lacks, or the move has been called off
            del self.loans[handoff]
            self._side.effects += [Unpin(loan.blocks), Send(loan.borrower, Found(handoff, ()))]
