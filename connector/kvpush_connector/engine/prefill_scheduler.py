"""Feeds vLLM's scheduler events to prefill's state machine, and sends its writes to the ranks."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvpush_connector.contract import CHUNKED_PUSH_SETTING, Progress, PushKind, RankIndex, own_span
from kvpush_connector.engine.admission import Admission
from kvpush_connector.engine.leg_scheduler import LegScheduler
from kvpush_connector.engine.lender import Lender
from kvpush_connector.engine.push_times import PushTimes
from kvpush_connector.engine.scheduler import HandoffScheduler, log
from kvpush_connector.engine.steps import StepOrders
from kvpush_connector.handoff.effects import Effect, Ended, Send, StopWriting, Write
from kvpush_connector.handoff.messages import Ask, Message, Offer, Outcome, Peer
from kvpush_connector.handoff.moves import is_move
from kvpush_connector.handoff.prefill import PrefillSide
from kvpush_connector.metrics import PushRecord
from kvpush_connector.transfer_params import PushTime, TransferParams
from kvpush_connector.transport.rank_channel import (
    Addresses,
    Connect,
    CoreEnd,
    Forget,
    Heartbeat,
    Post,
    Stop,
    WriteResult,
)
from kvpush_connector.vllm_adapter.protocols import AllocatedBlocks, BlockIds
from kvpush_connector.vllm_adapter.request import Request, log_bad_params

SILENT_RANK_SECONDS = 10


@dataclass
class Leg:
    """A request whose KV is to be pushed, for as long as it lives."""

    request: Request
    handoff: str
    may_wait_for_decode: bool
    prompt_tokens: int  # as it came. Some models leave the last one to decode, and prefill's token is then of no use
    is_held_back: bool = False  # until decode has room for it
    is_admitted: bool = False
    cached_tokens: int | None = None  # its prefix hit, each time that it is admitted
    last_step: int = 0  # that computed any of it


@dataclass
class Sent:
    """One handoff's writes, which count as one push."""

    gives_up: int | None = None  # the conversation whose copy is evicted first, once decode has it
    peer: str | None = None
    last_step: int | None = None  # set once the request has ended, if its last write must wait for that step's drafter
    writes: list[WriteResult] = field(default_factory=list)  # each for all ranks together


class PrefillScheduler(LegScheduler):
    side: PrefillSide

    def __init__(self, shared: HandoffScheduler) -> None:
        self._shared, self._core = shared, shared.core
        self.side = PrefillSide(shared.seconds_setting("kv_lease_duration", 30))
        self._early_block_tokens: list[int | None] = []  # for each cache group that is pushed while prefill runs
        self._legs: dict[str, Leg] = {}  # by request id
        self._unwanted: dict[str, str] = {}  # likewise, the handoffs that were cancelled before their request came
        self._results: dict[int, list[WriteResult]] = {}  # by write
        self._sent: dict[str, Sent] = {}  # by handoff
        self._push_times, self._lender = PushTimes(), Lender(shared, self.side, self._begin_loan)
        self._ranks = CoreEnd(Addresses(shared.me.engine_id, shared.me.ranks * shared.me.stages, own_span()))
        self._heard_at: dict[RankIndex, float] = {}
        threading.Thread(target=self._hear_ranks, name="kvpush-ranks", daemon=True).start()

    def cache_bound(self) -> None:
        self._admission = Admission(self._core.spare_tokens, self.side.awaits_room)
        if self._core.settings.get(CHUNKED_PUSH_SETTING, True):
            self._early_block_tokens = self._core.final_block_tokens()
        when = "when prefill has ended"
        if any(self._early_block_tokens):
            when = "while prefill runs" + ("" if all(self._early_block_tokens) else ", for the full-attention layers")
        log.info("kvpush: KV is pushed %s", when)

    def takes(self, params: TransferParams) -> bool:
        return params.do_remote_decode and not params.do_remote_prefill

    def add_request(self, request: Request, params: TransferParams) -> None:
        try:
            handoff = params.handoff(request.id)
        except ValueError as error:
            log_bad_params(request.id, error)
            return
        prompt = self._core.describe_prompt(request)
        self._core.prepare_to_send(request)
        blocks = [tokens and -(-request.prompt_tokens // tokens) for tokens in self._early_block_tokens]
        with self._shared.event() as now:
            if self.side.request_arrived(handoff, prompt, blocks, now):
                leg = Leg(request, handoff, params.decode_has_leg, prompt.tokens)
                gives_up = params.anchors.conversation if params.anchors and params.gives_up_copy else None
                self._legs[request.id], self._sent[handoff] = leg, Sent(gives_up)
            elif self.side.is_cancelled(handoff):
                self._unwanted[request.id] = handoff

    def tokens_to_receive(self, request: Request, cached_tokens: int) -> int | None:
        leg = self._legs.get(request.id)
        if leg is None or not leg.may_wait_for_decode:
            return 0
        with self._shared.event():
            leg.is_held_back = not self._admission.may_start(leg.handoff, self._core.room_for(request.prompt_tokens))
        return None if leg.is_held_back else 0

    def blocks_allocated(self, request: Request, blocks: AllocatedBlocks, tokens_to_receive: int) -> None:
        if leg := self._legs.get(request.id):
            with self._shared.event():
                leg.is_admitted, leg.cached_tokens = True, None
                self._admission.started(leg.handoff, self._core.room_for(request.prompt_tokens))

    def receive(self, sender: Peer, message: Message, now: float) -> None:
        if isinstance(message, Ask):
            self._lender.asked(sender, message)
        else:
            self.side.receive(sender, message, now)

    def _begin_loan(self, handoff: str) -> None:
        self._sent[handoff] = Sent()

    def needs_a_step(self) -> bool:
        return self._lender.needs_a_step()

    def before_step(self) -> None:
        if self._lender.loans:
            with self._shared.event() as now:
                self._lender.before_step(now)
        if any(self._early_block_tokens) and (admitted := [leg for leg in self._legs.values() if leg.is_admitted]):
            with self._shared.event() as now:
                for leg in admitted:
                    self._push_finished_blocks(leg, now)
        if not self._shared.requests and self.is_writing():
            self._shared.sleep_unless_a_step_is_due()

    def step_ordered(self, orders: StepOrders, scheduled: Mapping[str, int]) -> None:
        for request_id in scheduled.keys() & self._legs.keys():
            self._legs[request_id].last_step = orders.step

    def _push_finished_blocks(self, leg: Leg, now: float) -> None:
        """Writes the blocks of steps whose output the scheduler has. On a GPU, a later step may still be running."""
        request = leg.request
        if leg.cached_tokens is None:
            leg.cached_tokens = request.scheduled_tokens
        # Blocks are cached when allocated, so a prefix hit is known to be computed only once a step on it has returned.
        if not request.is_running or request.finished_tokens <= leg.cached_tokens:
            return
        finished = [self._core.final_tokens(request) // tokens if tokens else 0 for tokens in self._early_block_tokens]
        if any(wanted := self.side.chunk_wanted(leg.handoff, finished)):
            groups = zip(self._core.blocks_of(request), wanted, strict=True)
            chunk = self._core.pin([blocks[places.start : places.stop] for blocks, places in groups])
            self.side.chunk_computed(leg.handoff, chunk, now)
            self._shared.metrics.record_early_tokens(max(map(len, chunk)) * self._core.block_tokens)

    def finish_request(self, request: Request, block_ids: BlockIds) -> dict[str, object] | None:
        leg = self._legs.pop(request.id, None)
        if leg is None:
            return (
                self._response_params(request, self._unwanted.pop(request.id)) if request.id in self._unwanted else None
            )
        # Decode's blocks are the prompt's last ones, so any beyond the prompt would put every one in the wrong place.
        # Only a prefill endpoint has vLLM drop the output of a request that was preempted in its last step. On a
        # stand-in that request ends with no blocks and no computed tokens, so this is false for it too.
        has_kv = request.ended_with_just_its_prompt
        has_whole_prompt = has_kv and request.prompt_tokens == leg.prompt_tokens
        first_token = self._core.first_tokens.sampled_for(request) if has_whole_prompt else None
        with self._shared.event() as now:
            pushes = self._push_times.report(now)
            if self._core.drafter_outlasts_step and (sent := self._sent.get(leg.handoff)):
                sent.last_step = leg.last_step
            blocks = self._core.pin(self._core.blocks_to_send(block_ids)) if has_kv else None
            if not self.side.request_finished(leg.handoff, blocks, now, first_token, leg.request.cache_counts):
                return None  # which tells the router that the handoff has failed
        return self._response_params(request, leg.handoff, pushes)

    def _response_params(self, request: Request, handoff: str, pushes: Sequence[PushTime] = ()) -> dict[str, object]:
        me = self._shared.me
        return TransferParams(
            do_remote_prefill=True,
            handoff_id=handoff,
            remote_request_id=request.id,
            remote_engine_id=me.engine_id,
            remote_host=me.host,
            remote_port=me.port,
            tp_size=me.ranks,
            pp_size=me.stages,
            transfer_mode="push",
            pushes=tuple(pushes),
        ).as_dict()

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Write):
            sent = self._sent[effect.handoff]
            sent.peer = effect.to.engine_id
            self._ranks.send(Post(effect, sent.last_step))
            tokens = max(map(len, effect.target), default=0) * self._core.block_tokens
            self._push_times.write_began(effect.number, sent.peer, tokens, time.monotonic())
            self._shared.step_due |= sent.last_step is not None  # the next step shows that the drafter has ended
        elif isinstance(effect, StopWriting):
            self._ranks.send(Stop(effect.handoff))
        elif isinstance(effect, Send) and isinstance(effect.message, Offer):
            self._ranks.send(Connect(effect.to))
        elif isinstance(effect, Ended):
            sent = self._sent.pop(effect.handoff, Sent())
            self._record(effect.handoff, sent, effect.outcome)
            self._lender.ended(effect.handoff, effect.outcome)
            if effect.outcome is Outcome.WRITTEN:
                self._shared.give_up_copy(sent.gives_up)

    def forget_peer(self, engine_id: str) -> None:
        self._ranks.send(Forget(engine_id))
        self._push_times.forget(engine_id)

    def is_writing(self) -> bool:
        """Whether a finished prompt is being written.

        Its blocks will soon be free, so vLLM should wait, not preempt.
        """
        with self._shared.event() as now:
            return any(push.is_writing(now) and not push.computing for push in self.side.pushes.values())

    def release(self, handoff: str, now: float) -> bool:
        """Takes any handoff, since a release may overtake its request."""
        self.side.release(handoff, now)
        return True

    def progress(self, handoff: str, now: float) -> Progress:
        leg = next((leg for leg in list(self._legs.values()) if leg.handoff == handoff), None)
        if leg is None or not self._shared.is_stepping(now):
            return Progress.UNKNOWN
        if leg.is_held_back and self.side.awaits_room(handoff):
            return Progress.HELD_BACK
        return Progress.PREFILLING if leg.is_admitted else Progress.QUEUED

    def stuck_seconds(self, now: float) -> float | None:
        silence = now - max(min(self._heard_at.values(), default=now), self._shared.excused_until)
        return silence - SILENT_RANK_SECONDS if silence > SILENT_RANK_SECONDS else None

    def _hear_ranks(self) -> None:
        while True:
            report = self._ranks.receive()
            try:
                with self._shared.event(wake=True) as now:
                    if isinstance(report, Heartbeat):
                        if not report.needs_restart:  # or it counts as stuck
                            self._heard_at[report.rank] = now
                        self.side.writes_advanced(report.advanced, now)
                    else:
                        self._write_ended(report, now)
            except Exception:
                log.exception("kvpush: a rank's report hit an error")

    def _write_ended(self, result: WriteResult, now: float) -> None:
        results = self._results.setdefault(result.number, [])
        results.append(result)
        if len(results) == self._shared.me.ranks * self._shared.me.stages:
            whole = WriteResult.of_all_ranks(self._results.pop(result.number))
            self._sent[whole.handoff].writes.append(whole)
            self._push_times.write_ended(whole.number, whole.failure is None, now)
            self.side.write_ended(whole.handoff, whole.number, whole.failure, now)

    def _record(self, handoff: str, sent: Sent, outcome: Outcome) -> None:
        if outcome is Outcome.EXPIRED and not is_move(handoff):
            self._shared.metrics.record_expired_lease()
        # Only the time spent writing counts: the gaps between chunks are prefill's, not the link's.
        seconds, size = sum(write.seconds for write in sent.writes), sum(write.size for write in sent.writes)
        failed, is_first = any(w.failure for w in sent.writes), any(w.is_first for w in sent.writes)
        if sent.peer and (size or failed) and outcome is not Outcome.PEER_GONE:
            blocks = max(map(sum, zip(*(write.blocks for write in sent.writes), strict=True)), default=0)
            tokens = blocks * self._core.block_tokens
            push = PushRecord(sent.peer, not failed, seconds, size, tokens, is_first)
            if push.succeeded and PushKind.of(tokens, not is_first) is PushKind.LARGE:
                self._shared.meter.push_ended(tokens, seconds)
            if not is_move(handoff):  # the plan is only about the pairs
                self._shared.metrics.record_push(push)
                self._push_times.push_ended(push, time.monotonic())
