"""A request waits for its prefix to move only so long, whichever end is silent."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvpush_connector.engine.borrower import ASK_SECONDS, ROOM_SECONDS, Borrower
from kvpush_connector.engine.steps import StepOrders
from kvpush_connector.handoff.effects import Send
from kvpush_connector.handoff.messages import Ask, Found, Peer
from kvpush_connector.transfer_params import TransferParams
from kvpush_connector.vllm_adapter.prefix_cache import Hit

BLOCK, LENDER = 16, Peer("lender.1", "host", 5600, 1)


class Engine:
    """Stands in for the shared scheduler and an empty cache. Its ranks never report."""

    def __init__(self, prompt_tokens):
        self.me, self.orders, self.now, self.sent = Peer("me.1", "host", 5601, 1), StepOrders(), 0, []
        self.metrics = self.unpin_last = self.sleep_unless_a_step_is_due = Mock()
        cache = SimpleNamespace(block_tokens=BLOCK, has_tier=False, is_being_stored=lambda _: False)
        cache.find, cache.allocate = lambda _: Hit(0, ((0, 0),), ((),), False), lambda *_: ((1, 2),)
        self.core = SimpleNamespace(moves_prefixes=True, total_blocks=100, prefixes=cache, pin=lambda blocks: blocks)
        hashes = [b"%d" % number for number in range(prompt_tokens // BLOCK)]
        self.request = SimpleNamespace(id="r", prompt_tokens=prompt_tokens, output_tokens=0, block_hashes=hashes)
        self.requests, self.borrower = {"r": self.request}, Borrower(self)
        self.receives = self.borrower.side.receives.values
        self.borrower.add_request(self.request, TransferParams(prefix_from=LENDER))
        (self.ask,) = (each for each in self.sent if isinstance(each, Ask))

    @contextmanager
    def event(self):
        yield self.now
        effects, self.borrower.side.effects = self.borrower.side.effects, []
        self.sent += [each.message for each in effects if isinstance(each, Send)]
        for effect in effects:
            self.borrower.carry_out(effect)

    def is_waiting_at(self, seconds):
        while self.now < seconds:
            self.now += 0.5
            with self.event() as now:
                self.borrower.tick(now)
        return self.borrower.tokens_to_receive(self.request, 0) is None


@pytest.mark.parametrize(("tokens", "blocks"), [(47, 2), (48, 2), (49, 3)])
def test_it_asks_for_no_block_that_holds_the_prompts_last_token(tokens, blocks):
    assert len(Engine(tokens).ask.hashes) == blocks


def test_a_silent_lender_is_given_up_and_not_asked_again():
    engine = Engine(40)
    assert engine.is_waiting_at(ASK_SECONDS) and not engine.is_waiting_at(ASK_SECONDS + 1)
    assert engine.borrower.cut_off_from(engine.now) == ("lender",)


def test_ranks_that_never_get_ready_end_the_wait_and_are_no_fault_of_the_lenders():
    engine = Engine(40)
    with engine.event() as now:
        engine.borrower.receive(LENDER, Found(engine.ask.handoff, ((0, 2),)), now)
    engine.borrower.before_step()
    assert engine.ask.handoff in engine.orders.move
    assert engine.is_waiting_at(ROOM_SECONDS) and not engine.is_waiting_at(ROOM_SECONDS + 1)
    assert engine.orders.fail == [engine.ask.handoff] and not engine.borrower.cut_off_from(engine.now)
