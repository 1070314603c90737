"""One request's handle on the scheduler, from its arrival to its end.

    handle = scheduler.submit(facts, ...)
    while (placement := handle.next(snapshot, now)) is None:    # it raises a Refusal to refuse
        ...wait until woken, or until handle.waits_until
    reservation = handle.reserve(placement, now)
    ...run the attempt, and `report` how it ended. After a failure, ask `next` again
    handle.close(now)

The whole protocol of the queue is here, so a caller only has to wait.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kvpush_router.errors import NoRoom, NotAwake, QueueFull, Refusal
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.blame import FailedHandoff
from kvpush_router.scheduling.demand import MeteredDemand
from kvpush_router.scheduling.fair_share import FairShare
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import Outcome
from kvpush_router.scheduling.placement import Busy, Late, Placement, WaitsApart
from kvpush_router.scheduling.placer import Placer
from kvpush_router.scheduling.queue import Line, Queue, Waiter
from kvpush_router.scheduling.request import RequestState


@dataclass(eq=False, slots=True)
class RequestHandle:
    request: RequestState
    _size: int
    _wake: Callable[[], None]
    _placer: Placer
    _queue: Queue
    _fair_share: FairShare
    _demand: MeteredDemand
    _queue_seconds: float
    waits_until: float = 0.0  # stays 0 if it never waits
    _waiter: Waiter | None = None  # while it is in the queue
    _is_admitted: bool = False  # so its further attempts pass the queue
    _charged_tokens: float = 0.0  # to its tenant

    def next(self, snapshot: Snapshot, now: float) -> Placement | None:
        """Places the next attempt, and reserves nothing. Returns None if the request must wait. Raises a Refusal."""
        try:
            if self._is_admitted:
                return self._place_again(snapshot, now)
            return self._ask_in_turn(self._waiter, snapshot, now) if self._waiter else self._arrive(snapshot, now)
        except Refusal:
            self._leave_queue()
            raise

    def reserve(self, placement: Placement, now: float) -> Reservation:
        return self._placer.reserve(self.request, placement, now)

    def report(self, placement: Placement, outcome: Outcome, now: float) -> list[FailedHandoff]:
        """Returns the handoffs that are now known to have failed."""
        return self._placer.report(self.request, placement, outcome, now)

    def begin_resume(self, lost: Endpoint, avoided: list[Endpoint]) -> None:
        self._placer.begin_resume(self.request, lost, avoided)

    def can_move(self, snapshot: Snapshot, now: float, streaming_on: Endpoint | None) -> bool:
        """Whether the request would find a place, if its attempt on an unusable endpoint were given up now."""
        trial = replace(self.request)
        if streaming_on:
            self._placer.begin_resume(trial, streaming_on, [])
        return not (self._placer.refusal(snapshot, now, trial) or trial.facts.stored_id)

    def heir(self, snapshot: Snapshot, now: float, draining: Endpoint) -> Placement | None:
        """Returns where the request's stream could go on at once, with its KV. Asking changes nothing."""
        trial = replace(self.request)
        self._placer.begin_resume(trial, draining, [draining])
        return self._placer.heir_of_stream(trial, snapshot, now)

    def learn_prompt_tokens(self, counted: int, now: float) -> None:
        """Takes an engine's count, from which the router learns how far off its estimates are."""
        self._placer.estimates.learn_tokens(counted, self.request.facts.tokens, now)

    def correct_charge(self, prompt_tokens: int, answer_tokens: int) -> None:
        """Replaces the guess that its tenant was charged. An engine's counts may come after `close`."""
        if self._charged_tokens:
            facts = self.request.facts
            self._fair_share.correct(facts.tenant, self._charged_tokens, prompt_tokens, answer_tokens, facts.sequences)
            self._queue.wake_first()

    def close(self, now: float, has_left: bool = False) -> None:
        """`has_left` says that its client has gone before the answer's first byte."""
        if self._waiter:
            self._queue.note_wait_ended(has_left=True, now=now)
        elif has_left and self.waits_until:
            self._queue.note_left_once_placed(now)
        self._leave_queue()
        self._demand.end(now)

    def _arrive(self, snapshot: Snapshot, now: float) -> Placement | None:
        line = Line.APART if self.request.facts.stored_id else Line.ON_TIME
        if not self._must_queue():
            try:
                return self._admit(snapshot, now)
            except WaitsApart:
                line = Line.APART
            except Busy:
                pass
        facts, needs_handoff = self.request.facts, self._placer.candidates.needs_handoff(self.request)
        self.waits_until = now + self._queue_seconds
        self._waiter = Waiter(self._wake, facts.tenant, facts.priority, self._size, needs_handoff, line)
        self._queue.join(self._waiter)
        return None

    def _must_queue(self) -> bool:
        """Whether a new request has to wait behind those in the queue, without asking for a placement first.

        None overtakes another tenant, or a more urgent request. One that needs no handoff may overtake one that does,
        which may be waiting only for room for that. With objectives any may, since the others have found no placement
        that meets them.
        """
        facts = self.request.facts
        if not (self._queue and facts.generates):
            return False
        if not self._queue.is_turn_of(facts.tenant):
            return True
        if (first := self._queue.first_of(facts.tenant)) is None:
            return False
        if first.priority < facts.priority:
            return True
        if self._placer.aims_at_objectives:
            return False
        return self._placer.candidates.needs_handoff(self.request) or not first.needs_handoff

    def _ask_in_turn(self, waiter: Waiter, snapshot: Snapshot, now: float) -> Placement | None:
        if waiter.is_shed:
            raise QueueFull
        if now >= self.waits_until:
            raise (NotAwake if snapshot.intent.is_asleep else NoRoom)(self._queue_seconds)
        try:
            if self._queue.is_turn_of(waiter.tenant):  # which may have changed since it was woken
                return self._admit(snapshot, now)
        except Late:
            self._queue.move(waiter, Line.LATE)
        except WaitsApart:
            self._queue.move(waiter, Line.APART)
        except Busy:
            pass
        return None

    def _admit(self, snapshot: Snapshot, now: float) -> Placement:
        """Its tenant is charged before it leaves the queue, since that decides whose turn is next."""
        placement, facts = self._placer.place(self.request, snapshot, now), self.request.facts
        if facts.tenant and facts.generates and not self._charged_tokens:
            tokens = facts.tokens_within(snapshot.most_tokens)
            self._charged_tokens = self._fair_share.charge(facts.tenant, tokens, facts.sequences)
            self._queue.wake_first()
        if self._waiter:
            self._queue.note_wait_ended(has_left=False, now=now)
        self._leave_queue()
        self._demand.note_placed(placement)
        self._is_admitted = True
        return placement

    def _place_again(self, snapshot: Snapshot, now: float) -> Placement | None:
        """A request whose engine was stopped for sleep, just as it came, waits for the next like a new one."""
        try:
            return self._placer.place(self.request, snapshot, now)
        except Busy:
            self.request.forget_failures()
            self._is_admitted = False
            return self._arrive(snapshot, now)

    def _leave_queue(self) -> None:
        if self._waiter:
            self._queue.leave(self._waiter)
            self._waiter = None
