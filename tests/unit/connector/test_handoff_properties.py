"""Both state machines, joined by a network that delays, reorders, loses and repeats, scheduled by hypothesis."""

from collections import Counter
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import Fail, Send, StartAnswer, Unpin, Write
from kvpush_connector.handoff.messages import PROTOCOL_VERSION, Container, Envelope, Outcome, Peer, Prompt, SampledToken
from kvpush_connector.handoff.peers import Peers
from kvpush_connector.handoff.prefill import PrefillSide

LEASE, TIMEOUT, PROMPT_BLOCKS = 30, 480, 3
PROMPT, OTHER_PROMPT = Prompt(100, b"same"), Prompt(100, b"other")
DECODE = Peer("decode.1", "decode", 5600, 1)
choices = st.integers(0, 1000)


@dataclass
class Request:
    """One request, as each engine's scheduler sees it. An id may be used again, by a careless client."""

    handoff: str
    prompt: Prompt
    state: str = "new"
    has_started: bool = False  # from prefill's token
    blocks: tuple | None = None
    received: dict = field(default_factory=dict)  # what each of its blocks holds, as far as it has been notified

    @property
    def has_landed(self):
        return self.blocks is not None and len(self.received) == len(self.blocks[0])


class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.blocks, self.generation = 0.0, 0, 0
        self.decode, self.decode_peers = DecodeSide(TIMEOUT), Peers(DECODE)
        self.network, self.decode_requests, self.pinned = [], [], Counter()
        self.start_prefill()

    def start_prefill(self):
        self.generation += 1
        self.prefill_id = Peer(f"prefill.{self.generation}", "prefill", 5600, 1)
        self.prefill, self.prefill_peers = PrefillSide(LEASE), Peers(self.prefill_id)
        self.prefill_requests, self.writes, self.prefill_pinned = [], [], {}

    def fresh_blocks(self, count):
        self.blocks += count
        return (tuple(range(self.blocks - count, self.blocks)),)

    def computed_blocks(self, prompt, places):
        """New ones each time, as after a preemption."""
        blocks = self.fresh_blocks(len(places))
        self.prefill_pinned |= {block: (prompt, place) for block, place in zip(blocks[0], places, strict=True)}
        return blocks

    def settle_effects(self):
        for side, me in ((self.prefill, self.prefill_id), (self.decode, DECODE)):
            effects, side.effects = side.effects, []
            for effect in effects:
                if isinstance(effect, Send):
                    self.network.append(Envelope(me, Container(), effect.to, effect.message, PROTOCOL_VERSION))
                elif isinstance(effect, Write):
                    self.writes.append(effect)
                elif isinstance(effect, Unpin) and side is self.prefill:
                    for block in effect.blocks[0]:
                        del self.prefill_pinned[block]
                elif isinstance(effect, Unpin):
                    self.pinned.subtract(effect.blocks[0])
                    assert not -self.pinned, "freed twice"
                elif isinstance(effect, StartAnswer):
                    (request,) = (r for r in self.waiting("armed") if r.handoff == effect.handoff)
                    assert effect.token.sampling == request.prompt.digest, "took another prompt's token"
                    request.has_started = True
                elif isinstance(effect, Fail):
                    (request,) = (r for r in self.waiting() if r.handoff == effect.handoff)
                    request.state = "failed"

    def waiting(self, *states):
        return [r for r in self.decode_requests if r.state in (states or ("new", "allocated", "armed"))]

    # What clients and the router do.

    @initialize(steps=st.integers(0, 8), cached=st.integers(0, 1))
    def begin_part_way(self, steps, cached):
        """Starts along the happy path, so that the random steps are spent where the races are."""
        path = [
            lambda: self.decode_leg_arrives("a", PROMPT),
            lambda: self.prefill_leg_arrives("a", PROMPT),
            lambda: self.decode_advances(0, cached),
            lambda: self.decode_advances(0),
            lambda: self.deliver(0, repeat=True),
            lambda: self.deliver(-1, repeat=True),
            lambda: self.deliver(-1, repeat=True),
            lambda: self.prefill_steps(0, computed=1),
        ]
        for step in path[:steps]:
            step()

    @rule(handoff=st.sampled_from("ab"), prompt=st.sampled_from([PROMPT, PROMPT, OTHER_PROMPT]), quiet=st.booleans())
    def decode_leg_arrives(self, handoff, prompt, quiet=False):
        if handoff not in self.decode.receives:
            self.decode_requests.append(Request(handoff, prompt))
            notify = str(len(self.decode_requests) - 1)
            self.decode.request_arrived(handoff, self.prefill_id, prompt, notify, self.now, defer_seconds=2 * quiet)
            self.settle_effects()

    @rule(handoff=st.sampled_from("ab"))
    def decode_rejects_a_leg(self, handoff):
        self.decode.request_rejected(handoff, self.prefill_id)
        self.settle_effects()

    @rule(
        handoff=st.sampled_from("ab"), prompt=st.sampled_from([PROMPT, PROMPT, OTHER_PROMPT]), in_chunks=st.booleans()
    )
    def prefill_leg_arrives(self, handoff, prompt, in_chunks=True):
        if self.prefill.request_arrived(handoff, prompt, [PROMPT_BLOCKS if in_chunks else None], self.now):
            self.prefill_requests.append(Request(handoff, prompt))
        self.settle_effects()

    @precondition(lambda self: self.waiting())
    @rule(which=choices)
    def client_leaves_decode(self, which):
        request = pick(self.waiting(), which)
        request.state = "aborted"
        self.decode.give_up(request.handoff, Outcome.CANCELLED, self.now, fail=False)
        self.settle_effects()

    @rule(handoff=st.sampled_from("ab"))
    def router_releases_prefill(self, handoff):
        self.prefill.release(handoff, self.now)
        self.settle_effects()

    # What the engines do.

    @precondition(lambda self: self.waiting("new", "allocated"))
    @rule(which=choices, cached=st.integers(0, PROMPT_BLOCKS - 1))
    def decode_advances(self, which, cached=0):
        request = pick(self.waiting("new", "allocated"), which)
        if request.state == "new":
            request.state, request.blocks = "allocated", self.fresh_blocks(PROMPT_BLOCKS - cached)
            self.pinned.update(request.blocks[0])
            self.decode.allocated(request.handoff, request.blocks)
        else:
            request.state = "armed"
            self.decode.armed(request.handoff)
        self.settle_effects()

    @precondition(lambda self: self.prefill_requests)
    @rule(which=choices, computed=st.integers(0, PROMPT_BLOCKS))
    def prefill_steps(self, which, computed):
        request = pick(self.prefill_requests, which)
        if places := self.prefill.chunk_wanted(request.handoff, [computed])[0]:
            assert places.stop <= computed, "pushed a block that is not computed"
            self.prefill.chunk_computed(request.handoff, self.computed_blocks(request.prompt, places), self.now)
        self.settle_effects()

    @precondition(lambda self: self.prefill_requests)
    @rule(which=choices, aborted=st.sampled_from([False, False, False, True]))
    def prefill_finishes(self, which, aborted):
        request = self.prefill_requests.pop(which % len(self.prefill_requests))
        blocks = None if aborted else self.computed_blocks(request.prompt, range(PROMPT_BLOCKS))
        self.prefill.request_finished(request.handoff, blocks, self.now, SampledToken(7, request.prompt.digest))
        self.settle_effects()

    @precondition(lambda self: self.writes)
    @rule(which=choices)
    def write_advances(self, which):
        self.prefill.writes_advanced([pick(self.writes, which).handoff], self.now)
        self.settle_effects()

    @precondition(lambda self: self.writes)
    @rule(which=choices, succeeded=st.booleans(), notified=st.booleans())
    def write_ends(self, which, succeeded, notified):
        write = self.writes.pop(which % len(self.writes))
        if succeeded and notified:
            received = self.decode_requests[int(write.notify)].received
            for source, target in zip(write.source[0][::-1], write.target[0][::-1], strict=False):  # as vLLM pairs them
                assert target not in received, "a block counted twice would complete the request early"
                received[target] = self.prefill_pinned[source]
        self.prefill.write_ended(write.handoff, write.number, None if succeeded else Outcome.WRITE_FAILED, self.now)
        self.settle_effects()

    @precondition(lambda self: any(r.has_landed for r in self.waiting()))
    @rule(which=choices)
    def decode_sees_the_notification(self, which):
        request = pick([r for r in self.waiting() if r.has_landed], which)
        expected = [(request.prompt, place) for place in range(PROMPT_BLOCKS)][-len(request.blocks[0]) :]
        assert [request.received[block] for block in request.blocks[0]] == expected, "answered from the wrong KV"
        request.state = "answered"
        self.decode.landed(request.handoff)
        self.settle_effects()

    @precondition(lambda self: self.generation < 2)
    @rule()
    def prefill_restarts_at_the_same_address(self):
        self.start_prefill()

    # What the network and the clock do.

    @precondition(lambda self: self.network)
    @rule(which=choices, repeat=st.booleans())
    def deliver(self, which, repeat):
        envelope = pick(self.network, which) if repeat else self.network.pop(which % len(self.network))
        to_decode = envelope.to.host == DECODE.host
        side, peers = (self.decode, self.decode_peers) if to_decode else (self.prefill, self.prefill_peers)
        delivery = peers.open(envelope)
        side.effects += delivery.replies
        if delivery.gone:
            side.peer_gone(delivery.gone, self.now)
        if delivery.is_ours:
            side.receive(envelope.sender, envelope.message, self.now)
        self.settle_effects()

    @precondition(lambda self: self.network)
    @rule(which=choices)
    def lose(self, which):
        self.network.pop(which % len(self.network))

    @rule(seconds=st.sampled_from([0.5, 6, LEASE + 1, TIMEOUT + 1]), who=st.sampled_from(["prefill", "decode", "both"]))
    def time_passes(self, seconds, who, decode_steps=True):
        """An engine that does not tick is frozen."""
        self.now += seconds
        for name in ("prefill", "decode"):
            if who in (name, "both"):
                getattr(self, name).tick(self.now)
        if who != "prefill" and decode_steps:
            self.decode.notifications_read(self.now, self.now)
        self.settle_effects()

    @invariant()
    def no_block_is_free_under_a_write(self):
        for write in self.writes:
            assert all(self.pinned[block] for block in write.target[0]), "decode freed a block that is being written"
            assert self.prefill_pinned.keys() >= set(write.source[0]), "prefill freed a block that is being read"

    def teardown(self):
        """Once the network behaves and the work ends, no request still waits and nothing is held or remembered."""
        for _ in range(6):
            while self.network or self.writes or self.prefill_requests:
                if self.network:
                    self.deliver(0, repeat=False)
                elif self.writes:
                    self.write_ends(0, succeeded=True, notified=True)
                else:
                    self.prefill_finishes(0, aborted=False)
                self.no_block_is_free_under_a_write()
            while any(r.has_landed for r in self.waiting()):
                self.decode_sees_the_notification(0)
            self.time_passes(TIMEOUT + 1, "both")
        assert not self.waiting()
        assert not +self.pinned, "decode leaked"
        assert not self.prefill_pinned, "prefill leaked"
        assert not self.decode.receives
        assert not self.prefill.pushes and not self.prefill._closed


def pick(items, which):
    return items[which % len(items)]


TestHandoff = World.TestCase
TestHandoff.settings = settings(max_examples=600, stateful_step_count=40)
