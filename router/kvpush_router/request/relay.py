"""Passes an answer on to its client. If a stream breaks off, or its endpoint drains, further attempts resume it.

Only when to give up on a resume is decided here.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from kvpush_router.codecs.usage import events_with_usage
from kvpush_router.errors import Refusal, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.request.attempt import Attempt, Context
from kvpush_router.request.attempts import Attempts
from kvpush_router.request.client import Output
from kvpush_router.request.failures import loss_of, named_failure
from kvpush_router.request.history import History
from kvpush_router.request.http_exchange import Paused
from kvpush_router.request.journal import Journal
from kvpush_router.request.waits import EndpointUnreachable
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.outcome import (
    Answered,
    EndpointFailed,
    Failure,
    Trouble,
)
from kvpush_router.scheduling.placement import Placement
from kvpush_router.telemetry.timeline import Stage, Timeline

MOST_RESUMES = 8  # drains cast no suspicion on a request, so they need a bound of their own
RESUME_PAUSE_SECONDS = 0.5  # between looks for an engine that can resume a stream
ENGINE_LOST = "The engine was lost in the middle of the answer."


class AnswerBroken(Refusal):
    """An answer broke off after its first byte, and cannot be resumed."""

    status = 502


@dataclass(slots=True)
class Relay:
    _context: Context
    _fleet: Fleet
    _attempts: Attempts
    _journal: Journal
    _history: History
    _timeline: Timeline
    _stays_with: Attempt | None = None  # whose stream an heir has failed to take

    async def pass_on(self, client: Output) -> None:
        """Passes the response on, a stream in whole events. Raises AnswerBroken."""
        attempts = self._attempts
        if attempts.latest.has_wrong_usage and attempts.response.events:
            client = _WithUsage(attempts.latest, client)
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

    async def _pump(self, client: Output) -> Failure | None:
        """Passes on one attempt's response. Returns why it broke off, if it did."""
        attempts, journal = self._attempts, self._journal
        response, stream, endpoint = attempts.response, attempts.response.events, attempts.latest.endpoint

        def is_movable() -> bool:
            return journal.can_resume() and attempts.can_move(endpoint)

        if stream:
            journal.follow(stream)
        await client.write(response.take_head())
        response.lease.release()
        if placement := attempts.unfinished:
            attempts.unfinished, attempts.latest.is_movable = None, is_movable
            failure = await attempts.finish_handoff(placement)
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
        attempts, stream = self._attempts, self._attempts.response.events
        may_move = attempts.latest is not self._stays_with and 2 * attempts.resumes < MOST_RESUMES
        if not (stream and may_move and self._journal.can_resume()) or stream.is_complete:
            return None
        return attempts.handle.heir(self._fleet.snapshot(now := time.monotonic()), now, attempts.latest.endpoint)

    async def _hand_over(self) -> None:
        """Has an heir resume the paused stream. The draining endpoint keeps it until then, in case the heir cannot."""
        attempts = self._attempts
        if (heir := self._heir()) is None:
            return
        old, stream, began, outcome = attempts.latest, attempts.response.events, time.monotonic(), None
        assert stream
        attempts.resumes += 1
        self._journal.begin_resume()
        attempts.handle.begin_resume(old.endpoint, [old.endpoint])
        try:
            with contextlib.suppress(TimeoutError, Refusal):
                async with self._context.clock.timeout(self._context.settings.resume_seconds):
                    outcome = await attempts.run_one(heir, is_hand_over=True)
        finally:
            self._timeline.pause(Stage.RETRY, time.monotonic() - began)
            if isinstance(outcome, Answered) and attempts.latest.response:
                old.close()
                attempts.response = attempts.latest.response
                drained = EndpointFailed(old.endpoint, Trouble.ABSENT, "it drains, and hands its streams over")
                attempts.log.note_resumed(old.endpoint, drained, heir.endpoint, time.monotonic() - began)
            else:
                attempts.latest.close()
                attempts.latest = self._stays_with = old
                self._journal.cancel_resume(stream)
                self._history.withdraw_attempt()

    async def _resume(self, failure: Failure, streamed_seconds: float) -> None:
        attempts = self._attempts
        lost, began = attempts.latest.endpoint, time.monotonic()
        attempts.latest.close()
        if isinstance(failure, EndpointFailed):
            attempts.set_aside_if_unwell(failure)
        try:
            if not self._journal.can_resume() or attempts.resumes >= MOST_RESUMES:
                raise AnswerBroken(self._why_not_resumable())
            self._journal.begin_resume()
            if isinstance(failure, EndpointFailed):
                attempts.resumes += 1
                blame.note_loss(attempts.handle.request, failure, streamed_seconds)
                attempts.handle.begin_resume(lost, [lost])
            else:  # its retries go on as usual, but as resumes, since it has a token
                attempts.handle.request.resumes_from = lost
            await self._run_attempts_to_resume(lost)
        except Refusal as refusal:
            attempts.log.note_broken(lost, failure, str(refusal))
            raise AnswerBroken(f"{ENGINE_LOST} {refusal}") from refusal
        finally:
            self._timeline.pause(Stage.RETRY, time.monotonic() - began)
        attempts.log.note_resumed(lost, failure, attempts.latest.endpoint, time.monotonic() - began)

    async def _run_attempts_to_resume(self, lost: Endpoint) -> None:
        """Tries again for a while if no endpoint will do. The lost one is then allowed, in case it is well."""
        attempts = self._attempts
        give_up_at = self._context.clock.now() + self._context.settings.resume_seconds
        while True:
            try:
                return await attempts.run_until_answered(await attempts.place())
            except Unservable:
                if self._context.clock.now() >= give_up_at:
                    raise
            await asyncio.sleep(RESUME_PAUSE_SECONDS)
            attempts.handle.begin_resume(lost, [])

    def _why_not_resumable(self) -> str:
        if self._journal.was_dropped:
            return "The router was short of memory, and had let go of the request."
        if self._attempts.resumes >= MOST_RESUMES:
            return "It has been resumed too often."
        return "This one cannot be resumed."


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
