"""One request from its admission to the end of its answer, over as many attempts as that takes.

    async with Generation(...) as generation:
        await generation.pass_on(write)

Entering waits in the queue if need be, then runs attempts until one has a response for the client. If a stream then
breaks off, further attempts resume it from its journal. The scheduler places each attempt and is told how it ended, so
no rule about who serves a request is here. Leaving releases the endpoints.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Self

from kvpush_common import router_contract
from kvpush_router.budget import Lease
from kvpush_router.errors import Refusal, Unservable
from kvpush_router.execution.admission import admit
from kvpush_router.execution.attempt import Attempt, Context, UnsplitAttempt
from kvpush_router.execution.failures import loss_of, named_failure
from kvpush_router.execution.journal import Journal
from kvpush_router.execution.record import Record
from kvpush_router.execution.request import Request
from kvpush_router.execution.response import Response
from kvpush_router.execution.strategies import STRATEGIES
from kvpush_router.execution.timeline import Stage
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import EndpointUnreachable
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.demand import MeteredDemand
from kvpush_router.scheduling.outcome import Answered, Begun, EndpointFailed, Failure, HandedOff, Outcome, Trouble
from kvpush_router.scheduling.placement import Placement, Split
from kvpush_router.scheduling.request import RequestState
from kvpush_router.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

MOST_RESUMES = 8  # drains cast no suspicion on a request, so they need a bound of their own
RESUME_PAUSE_SECONDS = 0.5  # between looks for an engine that can resume a stream
ENGINE_LOST = "The engine was lost in the middle of the answer."


class AnswerBroken(Refusal):
    """An answer broke off after its first byte, and cannot be resumed."""

    status = 502


class Generation:
    attempt: Attempt  # the latest one
    opener: Attempt  # the one that gave the client its first byte, and so its headers and its cache figures
    response: Response  # that the client is getting

    def __init__(
        self, context: Context, scheduler: Scheduler, fleet: Fleet, request: Request, lease: Lease, record: Record
    ) -> None:
        """`lease` holds the request's body."""
        self._context, self._scheduler, self._fleet, self._request = context, scheduler, fleet, request
        self._state = scheduler.begin(request.facts, time.monotonic())
        request.goes_first = self._state.is_owed
        self._journal = Journal(request, lease, context.settings.resume_streams)
        self._record, self._resumes = record, 0
        self._unfinished: Split | None = None  # the placement of a handoff that is still running
        self._can_move = partial(_can_move, scheduler, fleet, self._state)

    async def __aenter__(self) -> Self:
        """Raises a Refusal if the request cannot be served."""
        snapshot, record = self._fleet.snapshot(time.monotonic()), self._record
        self._demand = MeteredDemand(self._scheduler.demand, self._state, snapshot)
        record.estimated_prompt_tokens = min(self._request.facts.tokens, snapshot.most_tokens)
        try:
            queue_seconds = self._context.settings.queue_seconds
            placement = await admit(self._state, self._request.size, self._scheduler, self._fleet, queue_seconds)
            record.timeline.placed_at = time.monotonic()
            self._demand.note_placed(placement)
            await self._run_attempts(placement)
        except BaseException:
            self._end()
            raise
        self.opener = self.attempt
        record.note_answer()
        if not self._unfinished:
            record.note_landed()
        if not self.response.events:
            self._request.forget_body()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.attempt.close()
        self._end()

    def _end(self) -> None:
        if self._state.charged_tokens:
            # A request that fails pays for its prompt too, or a tenant with only such requests would have every turn.
            tokens = self._record.tokens()
            prompt_tokens = tokens.prompt or self._record.estimated_prompt_tokens
            self._scheduler.correct_charge(self._state, prompt_tokens, tokens.answer)
        self._demand.end(time.monotonic())
        self._request.forget_body()  # now, and not whenever the garbage collector next runs

    async def pass_on(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Passes the response to `write`, a stream in whole events. Raises AnswerBroken."""
        while True:
            began = time.monotonic()
            if (failure := await self._pump(write)) is None:
                return
            await self._resume(failure, streamed_seconds=time.monotonic() - began)

    # Attempts.

    def _schedule(self) -> Placement:
        now = time.monotonic()
        return self._scheduler.schedule(self._state, self._fleet.snapshot(now), now)

    async def _run_attempts(self, placement: Placement) -> None:
        """Runs attempts until one has a response for the client, or raises a Refusal."""
        while isinstance(outcome := await self._run_attempt(placement), Failure):
            try:
                following = self._schedule()
            except Refusal as refusal:
                if isinstance(refusal, Unservable) and self._may_pass_error_on(placement, outcome):
                    break
                self._count(blame.blame_suspects(self._state, time.monotonic()))
                self.attempt.close()
                raise
            self.attempt.close()
            placement = following
        assert self.attempt.response
        self.response = self.attempt.response

    def _may_pass_error_on(self, placement: Placement, failure: Failure) -> bool:
        """Whether the last attempt's error says more than the router's own 503 would."""
        response = self.attempt.response
        if self._journal.is_resuming or response is None or not isinstance(failure, EndpointFailed):
            return False
        is_telling = failure.trouble is Trouble.UNEXPLAINED or (
            failure.trouble is Trouble.DECLINED and response.status >= 500
        )
        return is_telling and (not isinstance(placement, Split) or blame.is_at_fault(self._state))

    async def _run_attempt(self, placement: Placement) -> Outcome:
        context, request = self._context, self._request
        reservation = self._scheduler.reserve(self._state, placement, time.monotonic())
        if placement.is_late:
            context.metrics.late.inc()
        if isinstance(placement, Split):
            if placement.pair.has_stand_in:
                context.metrics.stand_ins.inc()
            strategy = STRATEGIES[placement.endpoint.connector]
            self.attempt = strategy(context, request, placement, reservation, self._journal)
        else:
            self.attempt = UnsplitAttempt(context, request, placement, reservation, self._journal)
        self.attempt.is_movable = self._can_move
        self._record.note_attempt(self.attempt)
        try:
            outcome = await self.attempt.run()
        except BaseException:
            self.attempt.close(client_left=True)
            raise
        if self._journal.is_resuming and not isinstance(outcome, Failure):
            stream = self.attempt.response and self.attempt.response.events
            if not (stream and stream.commits):  # whatever else it is, it does not follow what the client has
                outcome = EndpointFailed(placement.endpoint, Trouble.DECLINED, "it did not resume the stream")
        if isinstance(outcome, Begun) and isinstance(placement, Split):
            self._unfinished = placement
        else:
            self._report(placement, outcome)
        return outcome

    async def _finish_handoff(self, placement: Split) -> Failure | None:
        """Waits for the KV of a stream that has begun. A lost endpoint is left to `_resume`, as in any other stream."""
        outcome = await self.attempt.finish()
        self._record.note_landed()
        if not isinstance(outcome, EndpointFailed):
            self._report(placement, outcome)
        elif outcome.trouble is not Trouble.DECLINED:
            self._count([blame.FailedHandoff(placement.pair, blame.reason_for(outcome))])
        return outcome if isinstance(outcome, Failure) else None

    def _set_aside_if_unwell(self, failure: EndpointFailed) -> None:
        if failure.trouble in (Trouble.ABSENT, Trouble.CRASHED):
            self._fleet.set_aside(failure.endpoint)

    # Resuming.

    async def _pump(self, write: Callable[[bytes], Awaitable[None]]) -> Failure | None:
        """Passes on one attempt's response. Returns why it broke off, if it did."""
        response, stream, endpoint, journal = self.response, self.response.events, self.attempt.endpoint, self._journal

        def keep_and_write(data: bytes) -> Awaitable[None]:
            if stream:
                journal.pay_for(stream)
            return write(data)

        def is_movable() -> bool:
            return journal.can_resume() and self._can_move(endpoint)

        if stream:
            journal.follow(stream)
        await keep_and_write(response.take_head())
        response.lease.release()
        if placement := self._unfinished:
            self._unfinished, self.attempt.is_movable = None, is_movable
            failure = await self._finish_handoff(placement)
            await keep_and_write(response.take_head())
            if failure:
                return failure
        try:
            if response.rest:
                await self._context.client.pump(endpoint, response, keep_and_write, is_movable)
        except EndpointUnreachable as error:
            return None if stream and stream.is_complete else loss_of(endpoint, error)
        return named_failure(endpoint, stream.fault) if stream and stream.fault and stream.has_failed else None

    async def _resume(self, failure: Failure, streamed_seconds: float) -> None:
        lost, began = self.attempt.endpoint, time.monotonic()
        error = failure.error if isinstance(failure, EndpointFailed) else f"its handoff failed: {failure.reason}"
        about = {"request_id": self._request.client_id, "engine": lost.name, "error": error}
        self.attempt.close()
        if isinstance(failure, EndpointFailed):
            self._set_aside_if_unwell(failure)
        try:
            if not self._journal.can_resume() or self._resumes >= MOST_RESUMES:
                raise AnswerBroken(self._why_not_resumable())
            self._journal.begin_resume()
            if isinstance(failure, EndpointFailed):
                self._resumes += 1
                blame.note_loss(self._state, failure, streamed_seconds)
                self._scheduler.begin_resume(self._state, lost.pairing_group, [lost])
            else:
                self._scheduler.go_on_after_first_token(self._state, lost.pairing_group)
            await self._run_attempts_to_resume(lost)
        except Refusal as refusal:
            log.warning("stream broken", extra=about | {"reason": str(refusal)})
            raise AnswerBroken(f"{ENGINE_LOST} {refusal}") from refusal
        finally:
            self._record.timeline.pause(Stage.RETRY, time.monotonic() - began)
        self._context.metrics.count_resume(failure, time.monotonic() - began)
        log.info("stream resumed", extra=about | {"resumed_on": self.attempt.endpoint.name})

    async def _run_attempts_to_resume(self, lost: Endpoint) -> None:
        """Tries again for a while if no endpoint will do. The lost one is then allowed, in case it is well."""
        give_up_at = self._context.clock.now() + self._context.settings.resume_seconds
        while True:
            try:
                return await self._run_attempts(self._schedule())
            except Unservable:
                if self._context.clock.now() >= give_up_at:
                    raise
            await asyncio.sleep(RESUME_PAUSE_SECONDS)
            self._scheduler.begin_resume(self._state, lost.pairing_group, [])

    def _why_not_resumable(self) -> str:
        if self._journal.was_dropped:
            return "The router was short of memory, and had let go of the request."
        return "It has been resumed too often." if self._resumes >= MOST_RESUMES else "This one cannot be resumed."

    # Counting.

    def _report(self, placement: Placement, outcome: Outcome) -> None:
        attempt, metrics = self.attempt, self._context.metrics
        self._count(self._scheduler.report(self._state, placement, outcome, time.monotonic()))
        if isinstance(outcome, EndpointFailed):
            self._set_aside_if_unwell(outcome)
        match placement, outcome:
            case Split(pair), HandedOff():
                metrics.count_handoff(pair, router_contract.OK)
            case _, Answered():
                if attempt.unsplit_reason and self._request.facts.generates and not self._resumes:
                    metrics.unsplit_counter(attempt.unsplit_reason).inc()
            case _ if isinstance(outcome, Failure):
                self._log_failure(placement, outcome)

    def _count(self, failed: list[blame.FailedHandoff]) -> None:
        for each in failed:
            self._context.metrics.count_handoff(each.pair, each.reason)

    def _log_failure(self, placement: Placement, failure: Failure) -> None:
        about = {"request_id": self._request.client_id, "engine_request_id": self.attempt.id}
        about |= {"engine": placement.endpoint.name} | (
            {"error": failure.error} if isinstance(failure, EndpointFailed) else {}
        )
        if isinstance(placement, Split):
            about |= {"prefill": placement.pair.prefill.name, "reason": blame.reason_for(failure)}
        log.warning("handoff failed" if isinstance(placement, Split) else "engine failed", extra=about)


def _can_move(scheduler: Scheduler, fleet: Fleet, request: RequestState, streaming_on: Endpoint | None = None) -> bool:
    now = time.monotonic()
    return scheduler.can_move(request, fleet.snapshot(now), now, streaming_on)
