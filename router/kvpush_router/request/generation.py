"""One request from its admission to the end of its answer, over as many attempts as that takes.

    async with Generation(...) as generation:
        await generation.pass_on(client)

Entering waits in the queue if need be, then runs attempts until one has a response for the client. If a stream then
breaks off, or its endpoint drains, further attempts resume it from its journal. Its handle places each attempt and is
told how it ended. Only when to give up on a resume is decided here. Leaving releases the endpoints.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from functools import partial
from typing import Self

from kvpush_router.budget import Lease
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.usage import answer_with_usage, events_with_usage
from kvpush_router.errors import Refusal, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.request.attempt import Attempt, Context, UnsplitAttempt
from kvpush_router.request.client import Output
from kvpush_router.request.failures import loss_of, named_failure
from kvpush_router.request.history import History
from kvpush_router.request.http_exchange import Paused
from kvpush_router.request.journal import Journal
from kvpush_router.request.response import Response
from kvpush_router.request.strategies import STRATEGIES
from kvpush_router.request.waits import EndpointUnreachable
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.handle import RequestHandle
from kvpush_router.scheduling.outcome import (
    Answered,
    Begun,
    EndpointFailed,
    Failure,
    Outcome,
    Trouble,
)
from kvpush_router.scheduling.placement import Placement, Split
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.telemetry.attempt_log import AttemptLog
from kvpush_router.telemetry.record import Record
from kvpush_router.telemetry.timeline import Stage

MOST_RESUMES = 8  # drains cast no suspicion on a request, so they need a bound of their own
RESUME_PAUSE_SECONDS = 0.5  # between looks for an engine that can resume a stream
ENGINE_LOST = "The engine was lost in the middle of the answer."


class AnswerBroken(Refusal):
    """An answer broke off after its first byte, and cannot be resumed."""

    status = 502


class Generation:
    attempt: Attempt  # the latest one
    response: Response  # that the client is getting

    def __init__(
        self, context: Context, scheduler: Scheduler, fleet: Fleet, request: ApiRequest, lease: Lease, record: Record
    ) -> None:
        """`lease` holds the request's body."""
        self._context, self._scheduler, self._fleet, self._request = context, scheduler, fleet, request
        self._woken = asyncio.Event()
        self._journal = Journal(request, lease, context.settings.resume_streams)
        self.history, self._timeline, self._resumes = History(record), record.timeline, 0
        self._record, self._attempt_log = record, AttemptLog(context.metrics, request.client_id)
        self._unfinished: Split | None = None  # the placement of a handoff that is still running
        self._stays_with: Attempt | None = None  # whose stream an heir has failed to take

    async def __aenter__(self) -> Self:
        """Raises a Refusal if the request cannot be served."""
        snapshot, request = self._fleet.snapshot(now := time.monotonic()), self._request
        self._handle = self._scheduler.submit(request.facts, snapshot, now, self._woken.set, request.size)
        self._state, self._can_move = self._handle.request, partial(_can_move, self._handle, self._fleet)
        request.goes_first = self._state.is_owed and request.facts.sequences == 1  # thousands would pass everyone
        request.anchors, self.history.cached_share = self._state.anchors, self._state.cached_share
        self.history.estimated_prompt_tokens = request.facts.tokens_within(snapshot.most_tokens)
        try:
            placement = self._next() or await self._wait_in_queue()
            self._timeline.placed_at = time.monotonic()
            await self._run_attempts(placement)
        except BaseException:
            self.history.note_end()
            self._end()
            raise
        self.history.note_answer(self.response)
        if not self._unfinished:
            self.history.note_landed()
        if not self.response.events:
            self._request.forget_body()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.attempt.close()
        self._end()

    def _end(self) -> None:
        self._handle.close(time.monotonic())
        self._request.forget_body()  # now, and not whenever the garbage collector next runs

    async def ask_for_counts(self) -> None:
        """Only its engine knows how much work it had done on a request whose client has left."""
        self.history.note_receipt(await self._context.client.receipt(self.attempt.endpoint, self.attempt.id))

    def settle(self) -> None:
        """Completes the record, and charges the tenant for what was used. Call it once, after leaving."""
        self.history.note_end()
        # A request that fails pays for its prompt too, or a tenant with only such requests would have every turn.
        tokens = self._record.tokens
        if tokens.prompt and not tokens.are_estimated:
            self._handle.learn_prompt_tokens(tokens.prompt, time.monotonic())
        self._handle.correct_charge(tokens.prompt or self.history.estimated_prompt_tokens, tokens.answer)

    async def correct_whole_answer(self) -> None:
        """Puts prefill's cache figures into a good answer that has all come, if decode did not know them."""
        response, codec = self.response, self._request.codec
        is_wrong = self.attempt.has_wrong_usage and codec.cache_field in response.head
        if is_wrong and (usage := await self.attempt.prefill_usage()):
            response.head = answer_with_usage(codec, response.head, usage)

    async def pass_on(self, client: Output) -> None:
        """Passes the response on, a stream in whole events. Raises AnswerBroken."""
        if self.attempt.has_wrong_usage and self.response.events:
            client = _WithUsage(self.attempt, client)
        while True:
            began = time.monotonic()
            try:
                failure = await self._pump(client)
            except Paused:
                await self._hand_over()
                continue
            if failure is None:
                return
            await self._resume(failure, streamed_seconds=time.monotonic() - began)

    # Attempts.

    def _next(self) -> Placement | None:
        now = time.monotonic()
        return self._handle.next(self._fleet.snapshot(now), now)

    async def _wait_in_queue(self) -> Placement:
        while True:
            with contextlib.suppress(TimeoutError):  # then the handle refuses it
                async with asyncio.timeout(self._handle.waits_until - time.monotonic()):
                    await self._woken.wait()
            self._woken.clear()
            if placement := self._next():
                return placement

    async def _run_attempts(self, placement: Placement) -> None:
        """Runs attempts until one has a response for the client, or raises a Refusal."""
        while isinstance(outcome := await self._run_attempt(placement), Failure):
            try:
                if (following := self._next()) is None:
                    self.attempt.close()
                    following = await self._wait_in_queue()
            except Refusal as refusal:
                if isinstance(refusal, Unservable) and self._may_pass_error_on(placement, outcome):
                    break
                self._attempt_log.note_failed_handoffs(blame.blame_suspects(self._state, time.monotonic()))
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
        is_telling = failure.trouble in (Trouble.UNEXPLAINED, Trouble.LACKS_MEDIA) or (
            failure.trouble is Trouble.DECLINED and response.status >= 500
        )
        return is_telling and (not isinstance(placement, Split) or blame.is_at_fault(self._state))

    async def _run_attempt(self, placement: Placement, is_hand_over: bool = False) -> Outcome:
        context, request = self._context, self._request
        reservation = self._handle.reserve(placement, time.monotonic())
        self._attempt_log.note_placed(placement)
        if isinstance(placement, Split):
            strategy = STRATEGIES[placement.endpoint.connector]
            self.attempt = strategy(context, request, placement, reservation, self._journal)
        else:
            self.attempt = UnsplitAttempt(context, request, placement, reservation, self._journal)
        if not is_hand_over:  # which can always go back to its draining endpoint
            self.attempt.is_movable = self._can_move
        self.history.note_attempt(self.attempt)
        try:
            outcome = await self.attempt.run()
        except BaseException:
            self.attempt.close(is_abandoned=True)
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
        self.history.note_landed()
        if not isinstance(outcome, EndpointFailed):
            self._report(placement, outcome)
        elif outcome.trouble is not Trouble.DECLINED:
            reason = blame.reason_for(outcome, placement.pair)
            self._attempt_log.note_failed_handoffs([blame.FailedHandoff(placement.pair, reason)])
        return outcome if isinstance(outcome, Failure) else None

    def _report(self, placement: Placement, outcome: Outcome) -> None:
        """Tells the scheduler, the fleet and the log how an attempt has ended."""
        self._attempt_log.note_failed_handoffs(self._handle.report(placement, outcome, time.monotonic()))
        if isinstance(outcome, EndpointFailed):
            self._set_aside_if_unwell(outcome)
        if not isinstance(outcome, Answered):
            self._attempt_log.note_outcome(placement, outcome, self.attempt.id)
        elif reason := self.attempt.unsplit_reason:
            self._attempt_log.note_unsplit(self._state, reason, outcome, is_resume=bool(self._resumes))

    def _set_aside_if_unwell(self, failure: EndpointFailed) -> None:
        is_known = failure.endpoint.identity is not None and failure.endpoint.identity.is_draining
        if failure.trouble in (Trouble.ABSENT, Trouble.CRASHED) and not is_known:
            self._fleet.set_aside(failure.endpoint)

    # Resuming.

    async def _pump(self, client: Output) -> Failure | None:
        """Passes on one attempt's response. Returns why it broke off, if it did."""
        response, stream, endpoint, journal = self.response, self.response.events, self.attempt.endpoint, self._journal

        def is_movable() -> bool:
            return journal.can_resume() and self._can_move(endpoint)

        if stream:
            journal.follow(stream)
        await client.write(response.take_head())
        response.lease.release()
        if placement := self._unfinished:
            self._unfinished, self.attempt.is_movable = None, is_movable
            failure = await self._finish_handoff(placement)
            await client.write(response.take_head())
            if failure:
                return failure
        try:
            if response.rest:
                await self._context.client.pump(endpoint, response, client, is_movable, lambda: bool(self._heir()))
        except EndpointUnreachable as error:
            return None if stream and stream.is_complete else loss_of(endpoint, error)
        return named_failure(endpoint, stream.fault) if stream and stream.fault and stream.has_failed else None

    def _heir(self) -> Placement | None:
        """A stream that has moved often stays, so that it has resumes left for a fault."""
        stream, may_move = (
            self.response.events,
            self.attempt is not self._stays_with and 2 * self._resumes < MOST_RESUMES,
        )
        if not (stream and may_move and self._journal.can_resume()) or stream.is_complete:
            return None
        return self._handle.heir(self._fleet.snapshot(now := time.monotonic()), now, self.attempt.endpoint)

    async def _hand_over(self) -> None:
        """Has an heir resume the paused stream. The draining endpoint keeps it until then, in case the heir cannot."""
        if (heir := self._heir()) is None:
            return
        old, stream, began, outcome = self.attempt, self.response.events, time.monotonic(), None
        assert stream
        self._resumes += 1
        self._journal.begin_resume()
        self._handle.begin_resume(old.endpoint, [old.endpoint])
        try:
            with contextlib.suppress(TimeoutError, Refusal):
                async with self._context.clock.timeout(self._context.settings.resume_seconds):
                    outcome = await self._run_attempt(heir, is_hand_over=True)
        finally:
            self._timeline.pause(Stage.RETRY, time.monotonic() - began)
            if isinstance(outcome, Answered) and self.attempt.response:
                old.close()
                self.response = self.attempt.response
                drained = EndpointFailed(old.endpoint, Trouble.ABSENT, "it drains, and hands its streams over")
                self._attempt_log.note_resumed(old.endpoint, drained, heir.endpoint, time.monotonic() - began)
            else:
                self.attempt.close()
                self.attempt = self._stays_with = old
                self._journal.cancel_resume(stream)
                self.history.withdraw_attempt()

    async def _resume(self, failure: Failure, streamed_seconds: float) -> None:
        lost, began = self.attempt.endpoint, time.monotonic()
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
                self._handle.begin_resume(lost, [lost])
            else:
                self._state.resumes_from = lost  # its retries go on as usual, but as resumes, since it has a token
            await self._run_attempts_to_resume(lost)
        except Refusal as refusal:
            self._attempt_log.note_broken(lost, failure, str(refusal))
            raise AnswerBroken(f"{ENGINE_LOST} {refusal}") from refusal
        finally:
            self._timeline.pause(Stage.RETRY, time.monotonic() - began)
        self._attempt_log.note_resumed(lost, failure, self.attempt.endpoint, time.monotonic() - began)

    async def _run_attempts_to_resume(self, lost: Endpoint) -> None:
        """Tries again for a while if no endpoint will do. The lost one is then allowed, in case it is well."""
        give_up_at = self._context.clock.now() + self._context.settings.resume_seconds
        while True:
            try:
                return await self._run_attempts(self._next() or await self._wait_in_queue())
            except Unservable:
                if self._context.clock.now() >= give_up_at:
                    raise
            await asyncio.sleep(RESUME_PAUSE_SECONDS)
            self._handle.begin_resume(lost, [])

    def _why_not_resumable(self) -> str:
        if self._journal.was_dropped:
            return "The router was short of memory, and had let go of the request."
        return "It has been resumed too often." if self._resumes >= MOST_RESUMES else "This one cannot be resumed."


@dataclass(slots=True)
class _WithUsage:
    """Puts prefill's cache figures into a stream's events, since decode did not know them."""

    _opener: Attempt
    _client: Output

    async def write(self, data: bytes) -> None:
        codec = self._opener.request.codec
        usage = codec.cache_field in data and await self._opener.prefill_usage()
        await self._client.write(events_with_usage(codec, data, usage) if usage else data)

    def try_write(self, data: bytes) -> bool:
        return self._opener.request.codec.cache_field not in data and self._client.try_write(data)


def _can_move(handle: RequestHandle, fleet: Fleet, streaming_on: Endpoint | None = None) -> bool:
    now = time.monotonic()
    return handle.can_move(fleet.snapshot(now), now, streaming_on)
