"""Moves other endpoints' cached prefixes into this one's cache. See `handoff.moves`.

A request that names a lender waits, with no blocks, until its move has ended in any way. vLLM then finds what has come
as it finds any cached prefix.
"""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kvpush_connector.contract import Progress, endpoint_name
from kvpush_connector.engine.leg_scheduler import LegScheduler
from kvpush_connector.engine.receive_limit import ReceiveLimit, Verdict
from kvpush_connector.engine.scheduler import HandoffScheduler, log
from kvpush_connector.engine.steps import STEPS_UNDER_WAY, StepOrders, StepReport
from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import Effect, Ended, Reconnect, Send
from kvpush_connector.handoff.messages import Ask, Bequest, Blocks, Found, Message, Outcome, Peer, Ranges
from kvpush_connector.handoff.moves import SLOTS_FOR_LENDERS, describe_move, is_move, length_of, new_move_id
from kvpush_connector.pair_rules import peer_slots
from kvpush_connector.receipt import MOVED_PARAMETER
from kvpush_connector.transfer_params import TransferParams
from kvpush_connector.vllm_adapter.protocols import AllocatedBlocks, BlockIds
from kvpush_connector.vllm_adapter.request import Request

ASK_SECONDS = 4  # for the lender's answer, which waits for its step to end
ROOM_SECONDS = 25  # for room in this cache, and again for its ranks to be ready
STALL_SECONDS = 6  # for which the writes may make no progress
CUT_OFF_SECONDS = 60  # for which a lender is not asked again after a failure
LINK_FAILURES = (Outcome.WRITE_FAILED, Outcome.EXPIRED, Outcome.UNREACHABLE, Outcome.MISMATCH)


class Phase(Enum):
    NEW = auto()
    ASKING = auto()
    FOUND = auto()  # it waits for room
    ALLOCATED = auto()  # the tier may still be reading its blocks
    ORDERED = auto()  # the ranks know of it


@dataclass
class Move:
    lender: Peer
    hashes: tuple[bytes, ...]
    conversation: int | None
    bequest: Bequest | None = None
    phase: Phase = Phase.NEW
    deadline: float = 0.0
    first: int = 0  # the blocks before it are here already
    kept: Blocks = ()  # those, pinned, so that making room does not evict them
    ranges: Ranges = ()
    blocks: Blocks = ()
    armed_ranks: int = 0
    landed_ranks: int = 0


class Borrower(LegScheduler):
    side: DecodeSide

    def __init__(self, shared: HandoffScheduler) -> None:
        self._shared, self._core, self.side = shared, shared.core, DecodeSide(STALL_SECONDS)
        self._moves: dict[str, Move] = {}  # by handoff
        self._awaited: dict[str, str] = {}  # the handoff of each request that has named a lender, by its id
        self._moved_tokens: dict[str, int] = {}  # likewise
        self._bequests = deque[str](maxlen=4096)  # that have come. Each is sent several times
        self._lenders: set[Peer] = set()
        self._cut_off_until: dict[str, float] = {}  # by endpoint
        self._step_times = deque([time.monotonic()], maxlen=STEPS_UNDER_WAY)

    def takes(self, params: TransferParams) -> bool:
        return params.prefix_from is not None and not params.do_remote_prefill

    def add_request(self, request: Request, params: TransferParams) -> None:
        assert params.prefix_from
        if not self._core.moves_prefixes:
            return
        if not (hashes := self._before_last_token(request.block_hashes, request.prompt_tokens + request.output_tokens)):
            return
        with self._shared.event() as now:
            # The sequences of one request each come as a request of their own.
            same = (handoff for handoff, move in self._moves.items() if move.hashes[-1] == hashes[-1])
            self._awaited[request.id] = handoff = next(same, None) or new_move_id()
            if handoff not in self._moves and self._may_ask(params.prefix_from, now):
                move = Move(params.prefix_from, hashes, params.anchors.conversation if params.anchors else None)
                self._ask(handoff, self._moves.setdefault(handoff, move), now)

    def tokens_to_receive(self, request: Request, cached_tokens: int) -> int | None:
        return None if self._awaited.get(request.id) in self._moves else 0

    def blocks_allocated(self, request: Request, blocks: AllocatedBlocks, tokens_to_receive: int) -> None:
        return

    def finish_request(self, request: Request, block_ids: BlockIds) -> dict[str, object] | None:
        if request.id not in self._awaited:
            return None
        with self._shared.event() as now:
            handoff = self._awaited.pop(request.id)
            if (move := self._moves.get(handoff)) and not move.bequest and handoff not in self._awaited.values():
                self._give_up(handoff, Outcome.CANCELLED, now)
        tokens = self._moved_tokens.pop(request.id, 0)
        return {MOVED_PARAMETER: tokens} if tokens else None

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if isinstance(message, Found):
            self._found(sender, message, now)
        elif not isinstance(message, Bequest):
            self.side.receive(sender, message, now)
        elif self._core.moves_prefixes and is_move(message.handoff) and message.handoff not in self._bequests:
            self._bequests.append(message.handoff)
            if self._may_ask(sender, now):
                hashes = message.hashes
                if self._core.prefixes.has_window:  # so that the same prompt hits, as well as the next turn
                    hashes = self._before_last_token(hashes, message.prompt_tokens)
                self._moves[message.handoff] = Move(sender, hashes, message.anchors.conversation, message)

    def before_step(self) -> None:
        if not self._moves:
            return
        with self._shared.event() as now:
            for handoff, move in list(self._moves.items()):
                if move.phase is Phase.NEW:
                    self._ask(handoff, move, now)
                elif move.phase is Phase.ALLOCATED:
                    self._order(handoff, move)
                elif move.phase is Phase.FOUND:
                    self._allocate(handoff, move, now)
            only_waits = self._moves and all(self._awaited.get(each) in self._moves for each in self._shared.requests)
        if only_waits:
            self._shared.sleep_unless_a_step_is_due()

    def step_ordered(self, orders: StepOrders, scheduled: Mapping[str, int]) -> None:
        self._step_times.append(time.monotonic())

    def step_ended(self, report: StepReport | None) -> None:
        if not (report and self._moves):
            return
        with self._shared.event() as now:
            for handoff in report.unreachable:
                self._give_up(handoff, Outcome.UNREACHABLE, now)
            for handoff in filter(self._moves.get, report.armed):
                self._moves[handoff].armed_ranks += 1
                if self._moves[handoff].armed_ranks == self._shared.me.ranks:
                    self.side.armed(handoff)
            for handoff in filter(self._moves.get, report.moved):
                self._moves[handoff].landed_ranks += 1
                if self._moves[handoff].landed_ranks == self._shared.me.ranks and handoff in self.side.receives:
                    self._land(handoff, self._moves[handoff], now)

    def needs_a_step(self) -> bool:
        return self.side.awaits_notification() or any(map(self._has_a_step_to_take, self._moves.values()))

    def has_work(self, now: float) -> bool:
        return bool(self._moves)

    def tick(self, now: float) -> None:
        for handoff, move in list(self._moves.items()):
            is_armed = move.armed_ranks >= self._shared.me.ranks
            if move.phase is not Phase.NEW and not is_armed and now > move.deadline:
                self._give_up(handoff, Outcome.EXPIRED if move.phase is Phase.ASKING else Outcome.CANCELLED, now)
            elif move.phase is Phase.ASKING:
                self._send_ask(handoff, move)
            elif not is_armed:
                self.side.extend_deadline(handoff, now)  # this engine's own long steps are no fault of the link
        self.side.notifications_read(self._step_times[0], now)
        self.side.tick(now)

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Reconnect):
            self._shared.orders.reconnect.append(effect.peer.engine_id)
        elif isinstance(effect, Ended) and (move := self._moves.pop(effect.handoff, None)):
            self._shared.unpin_last(move.kept)
            self._shared.metrics.record_move(effect.outcome)
            if move.phase is Phase.ORDERED:
                self._shared.orders.fail.append(effect.handoff)
            if effect.outcome in LINK_FAILURES:
                log.warning("kvpush: a prefix did not move from %r: %s", move.lender.engine_id, effect.outcome)
                self._cut_off(move.lender, time.monotonic())

    def forget_peer(self, engine_id: str) -> None:
        self._shared.orders.gone.append(engine_id)

    def release(self, handoff: str, now: float) -> bool:
        return False

    def progress(self, handoff: str, now: float) -> Progress:
        return Progress.UNKNOWN

    def cut_off_from(self, now: float) -> tuple[str, ...]:
        self._cut_off_until = {name: until for name, until in self._cut_off_until.items() if now < until}
        return tuple(self._cut_off_until)

    def _before_last_token(self, hashes: Sequence[bytes], tokens: int) -> tuple[bytes, ...]:
        """vLLM always computes a prompt's last token, and a sliding window must end where its cache hit does."""
        return tuple(hashes[: (tokens - 1) // self._core.prefixes.block_tokens])

    def _may_ask(self, lender: Peer, now: float) -> bool:
        me = self._shared.me
        if lender.engine_id == me.engine_id or endpoint_name(lender.engine_id) in self.cut_off_from(now):
            return False
        slots = sum(peer_slots(each.ranks, each.stages, me.ranks) for each in {lender, *self._lenders})
        if slots > SLOTS_FOR_LENDERS or self._has_hung(lender, now):
            why = "this engine has no peer slot left for it" if slots > SLOTS_FOR_LENDERS else "its writes have hung"
            log.warning("kvpush: no prefix moves from %r: %s", lender.engine_id, why)
            self._cut_off(lender, now)
            return False
        self._lenders.add(lender)
        return True

    def _has_hung(self, lender: Peer, now: float) -> bool:
        """Whether blocks have long been in quarantine for its writes. More would only join them."""
        its_own = (each for each in self._shared.receives() if each.prefill == lender and each.blocks)
        return any(each.given_up_at is not None and now > each.given_up_at + ASK_SECONDS for each in its_own)

    def _cut_off(self, lender: Peer, now: float) -> None:
        self._cut_off_until[endpoint_name(lender.engine_id)] = now + CUT_OFF_SECONDS

    def _ask(self, handoff: str, move: Move, now: float) -> None:
        hit = self._core.prefixes.find(move.hashes)
        move.first, move.kept = hit.length, self._core.pin(hit.blocks)
        move.phase, move.deadline = Phase.ASKING, now + ASK_SECONDS
        self._send_ask(handoff, move)

    def _send_ask(self, handoff: str, move: Move) -> None:
        self.side.effects.append(Send(move.lender, Ask(handoff, move.hashes, move.first, move.conversation)))

    def _found(self, lender: Peer, found: Found, now: float) -> None:
        handoff, move = found.handoff, self._moves.get(found.handoff)
        if move is None:
            if found.ranges:
                self.side.request_rejected(handoff, lender)
        elif move.phase is not Phase.ASKING or move.lender != lender:
            pass
        elif length_of(found.ranges) <= 0:
            self._give_up(handoff, Outcome.ABORTED, now)
        elif len(found.ranges) != len(move.kept) or not all(a <= b <= len(move.hashes) for a, b in found.ranges):
            self._give_up(handoff, Outcome.MISMATCH, now)
        else:
            move.phase, move.ranges, move.deadline = Phase.FOUND, found.ranges, now + ROOM_SECONDS
            self._shared.step_due = True
            prompt = describe_move(move.hashes, move.ranges, self._core.prefixes.block_tokens)
            self.side.request_arrived(handoff, lender, prompt, handoff, now)

    def _allocate(self, handoff: str, move: Move, now: float) -> None:
        """Moves share the limit on what may wait for KV. Each running request keeps a block to grow into."""
        limit = ReceiveLimit(self._core.total_blocks, self._shared.receives())
        verdict = limit.judge(self.side.receives[handoff], sum(stop - start for start, stop in move.ranges))
        if verdict is Verdict.REFUSE:
            self._give_up(handoff, Outcome.REFUSED, now)
        elif verdict is Verdict.ADMIT and (
            blocks := self._core.prefixes.allocate(move.ranges, len(self._shared.requests))
        ):
            move.phase, move.blocks, move.deadline = Phase.ALLOCATED, blocks, now + ROOM_SECONDS
            self.side.allocated(handoff, blocks)
            if not self._core.prefixes.has_tier:
                self._order(handoff, move)

    def _order(self, handoff: str, move: Move) -> None:
        if not self._core.prefixes.is_being_stored(move.blocks):
            move.phase, self._shared.orders.move[handoff] = Phase.ORDERED, (move.lender, move.blocks)

    def _land(self, handoff: str, move: Move, now: float) -> None:
        self._core.prefixes.insert(move.hashes, move.ranges, move.blocks)
        tokens = length_of(move.ranges) * self._core.prefixes.block_tokens
        self._moved_tokens |= {request: tokens for request, each in self._awaited.items() if each == handoff}
        self._shared.metrics.record_moved_tokens(tokens)
        if (bequest := move.bequest) and (ledger := self._shared.ledger):
            ledger.request_arrived(handoff, bequest.anchors, move.hashes, bequest.prompt_tokens, now)
            ledger.request_ended(handoff, now)
        self.side.landed(handoff)

    def _give_up(self, handoff: str, outcome: Outcome, now: float) -> None:
        if handoff in self.side.receives:
            self.side.give_up(handoff, outcome, now, fail=True)
        elif move := self._moves.get(handoff):
            self.side.effects.append(Ended(handoff, outcome))
            if outcome is not Outcome.ABORTED:
                self.side.request_rejected(handoff, move.lender)

    def _has_a_step_to_take(self, move: Move) -> bool:
        is_arming = move.phase is Phase.ORDERED and move.armed_ranks < self._shared.me.ranks
        return is_arming or move.phase in (Phase.NEW, Phase.ALLOCATED)
