"""Runs one request's attempts, one at a time. Its handle places each, and is told how each has ended."""

import asyncio
import time
from functools import partial

from kvpush_router.clock import wait_at_most
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.errors import Refusal, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.request.attempt import Attempt, Context, UnsplitAttempt
from kvpush_router.request.history import History
from kvpush_router.request.journal import Journal
from kvpush_router.request.response import Response
from kvpush_router.request.strategies import STRATEGIES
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


class Attempts:
    latest: Attempt
    response: Response  # that the client is getting

    def __init__(
        self,
        context: Context,
        scheduler: Scheduler,
        fleet: Fleet,
        request: ApiRequest,
        journal: Journal,
        history: History,
    ) -> None:
        self._context, self._fleet, self._request = context, fleet, request
        self._journal, self._history = journal, history
        self._woken, self.log = asyncio.Event(), AttemptLog(context.metrics, request.client_id)
        snapshot = fleet.snapshot(now := time.monotonic())
        self.handle = scheduler.submit(request.facts, snapshot, now, self._woken.set, request.size)
        self.can_move = partial(_can_move, self.handle, fleet)
        self.unfinished: Split | None = None  # the placement of a handoff that is still running
        self.resumes = 0

    async def place(self) -> Placement:
        """Waits in the queue if need be. Raises a Refusal."""
        return self._next() or await self._wait_in_queue()

    async def run_until_answered(self, placement: Placement) -> None:
        """Runs attempts until one has a response for the client, or raises a Refusal."""
        while isinstance(outcome := await self.run_one(placement), Failure):
            try:
                if (following := self._next()) is None:
                    self.latest.close()
                    following = await self._wait_in_queue()
            except Refusal as refusal:
                if isinstance(refusal, Unservable) and self._may_pass_error_on(placement, outcome):
                    break
                self.log.note_failed_handoffs(blame.blame_suspects(self.handle.request, time.monotonic()))
                self.latest.close()
                raise
            self.latest.close()
            placement = following
        assert self.latest.response
        self.response = self.latest.response

    async def run_one(self, placement: Placement, is_hand_over: bool = False) -> Outcome:
        context, request = self._context, self._request
        reservation = self.handle.reserve(placement, time.monotonic())
        request.adapter_version = self.handle.request.adapter_version
        self.log.note_placed(placement)
        if isinstance(placement, Split):
            strategy = STRATEGIES[placement.endpoint.connector]
            self.latest = strategy(context, request, placement, reservation, self._journal)
        else:
            self.latest = UnsplitAttempt(context, request, placement, reservation, self._journal)
        if not is_hand_over:  # which can always go back to its draining endpoint
            self.latest.is_movable = self.can_move
        self._history.note_attempt(self.latest)
        try:
            outcome = await self.latest.run()
        except BaseException:
            self.latest.close(is_abandoned=True)
            raise
        if self._journal.is_resuming and not isinstance(outcome, Failure):
            stream = self.latest.response and self.latest.response.events
            if not (stream and stream.commits):  # whatever else it is, it does not follow what the client has
                outcome = EndpointFailed(placement.endpoint, Trouble.DECLINED, "it did not resume the stream")
        if isinstance(outcome, Begun) and isinstance(placement, Split):
            self.unfinished = placement
        else:
            self._report(placement, outcome)
        return outcome

    async def finish_handoff(self, placement: Split) -> Failure | None:
        """Waits for the KV of a stream that has begun. A lost endpoint is left to the relay, as in any stream."""
        outcome = await self.latest.finish()
        self._history.note_landed()
        if not isinstance(outcome, EndpointFailed):
            self._report(placement, outcome)
        elif outcome.trouble is not Trouble.DECLINED:
            reason = blame.reason_for(outcome, placement.pair)
            self.log.note_failed_handoffs([blame.FailedHandoff(placement.pair, reason)])
        return outcome if isinstance(outcome, Failure) else None

    def set_aside_if_unwell(self, failure: EndpointFailed) -> None:
        if failure.trouble in (Trouble.ABSENT, Trouble.CRASHED) and not failure.endpoint.is_draining:
            self._fleet.set_aside(failure.endpoint)

    def _next(self) -> Placement | None:
        now = time.monotonic()
        return self.handle.next(self._fleet.snapshot(now), now)

    async def _wait_in_queue(self) -> Placement:
        while True:
            await wait_at_most(self.handle.waits_until - time.monotonic(), self._woken)  # then the handle refuses it
            self._woken.clear()
            if placement := self._next():
                return placement

    def _may_pass_error_on(self, placement: Placement, failure: Failure) -> bool:
        """Whether the last attempt's error says more than the router's own 503 would."""
        response = self.latest.response
        if self._journal.is_resuming or response is None or not isinstance(failure, EndpointFailed):
            return False
        is_telling = failure.trouble in (Trouble.UNEXPLAINED, Trouble.LACKS_MEDIA) or (
            failure.trouble is Trouble.DECLINED and response.status >= 500
        )
        return is_telling and (not isinstance(placement, Split) or blame.is_at_fault(self.handle.request))

    def _report(self, placement: Placement, outcome: Outcome) -> None:
        """Tells the scheduler, the fleet and the log how an attempt has ended."""
        self.log.note_failed_handoffs(self.handle.report(placement, outcome, time.monotonic()))
        if isinstance(outcome, EndpointFailed):
            self.set_aside_if_unwell(outcome)
        if not isinstance(outcome, Answered):
            self.log.note_outcome(placement, outcome, self.latest.id)
        elif reason := self.latest.unsplit_reason:
            self.log.note_unsplit(self.handle.request, reason, outcome, is_resume=bool(self.resumes))


def _can_move(handle: RequestHandle, fleet: Fleet, streaming_on: Endpoint | None = None) -> bool:
    now = time.monotonic()
    return handle.can_move(fleet.snapshot(now), now, streaming_on)
