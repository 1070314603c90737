"""One request from its admission to the end of its answer, over as many attempts as that takes.

    async with Generation(...) as generation:
        ...  # pass generation.response to the client

Entering waits in the queue if need be, then runs attempts until one has a response for the client. The scheduler places
each attempt and is told how it ended, so no rule about who serves a request is here. Leaving releases the endpoints.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Self

from kvpush_common import router_contract
from kvpush_router.execution.attempt import Attempt, Context, UnsplitAttempt
from kvpush_router.execution.client import Response
from kvpush_router.execution.request import Request
from kvpush_router.execution.strategies import STRATEGIES
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.scheduling.outcome import Answered, HandedOff, HandoffFailed, Outcome, Unreachable
from kvpush_router.scheduling.placement import Busy, Placement, Split
from kvpush_router.scheduling.queue import Overloaded
from kvpush_router.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


class Generation:
    attempt: Attempt  # the latest one
    response: Response  # of the attempt that succeeded

    def __init__(self, context: Context, scheduler: Scheduler, fleet: Fleet, request: Request) -> None:
        self._context, self._scheduler, self._fleet, self._request = context, scheduler, fleet, request
        self._state = scheduler.begin(request.facts)

    async def __aenter__(self) -> Self:
        """Raises Overloaded or Unservable if the request cannot be served."""
        placement = await self._admit()
        while not await self._run_attempt(placement):
            placement = self._schedule()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.attempt.close()

    async def stream_to(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Passes a streamed response to `write`, in whole events. Raises EndpointUnreachable if it breaks off."""
        await self._context.client.pump(self.attempt.endpoint, self.response, write)

    def _schedule(self) -> Placement:
        now = time.monotonic()
        return self._scheduler.schedule(self._state, self._fleet.snapshot(now), now)

    async def _admit(self) -> Placement:
        """Places the first attempt, after waiting in the queue if there is no room."""
        if not self._scheduler.must_queue(self._state):
            with contextlib.suppress(Busy):
                return self._schedule()
        turn, most_seconds = asyncio.Event(), self._context.settings.queue_seconds
        self._scheduler.queue.join(turn.set, self._request.size)
        try:
            async with asyncio.timeout(most_seconds):
                while True:
                    await turn.wait()
                    turn.clear()
                    with contextlib.suppress(Busy):
                        return self._schedule()
        except TimeoutError:
            raise Overloaded(f"No engine had room within {most_seconds:g} s. Try again shortly.") from None
        finally:
            self._scheduler.queue.leave(turn.set)

    async def _run_attempt(self, placement: Placement) -> bool:
        """Returns whether the attempt has a response for the client. If not, it is closed."""
        reservation = self._scheduler.reserve(self._state, placement)
        if isinstance(placement, Split):
            self.attempt = STRATEGIES[placement.endpoint.connector](
                self._context, self._request, placement, reservation
            )
        else:
            self.attempt = UnsplitAttempt(self._context, self._request, placement, reservation)
        try:
            outcome = await self.attempt.run()
        except BaseException:
            self.attempt.close(client_left=True)
            raise
        self._scheduler.report(self._state, placement, outcome, time.monotonic())
        self._count_and_log(placement, outcome)
        if isinstance(outcome, HandoffFailed | Unreachable):
            self.attempt.close()
            return False
        assert self.attempt.response
        self.response = self.attempt.response
        return True

    def _count_and_log(self, placement: Placement, outcome: Outcome) -> None:
        attempt, metrics = self.attempt, self._context.metrics
        about = {
            "request_id": self._request.client_id,
            "engine_request_id": attempt.id,
            "engine": attempt.endpoint.name,
        }
        match placement, outcome:
            case Split(pair), HandedOff():
                metrics.count_handoff(pair, router_contract.OK)
            case Split(pair), HandoffFailed(reason):
                metrics.count_handoff(pair, reason)
                log.warning("handoff failed", extra=about | {"prefill": pair.prefill.name, "reason": reason})
            case _, Unreachable(error):
                log.warning("engine unreachable", extra=about | {"error": error})
            case _, Answered() if attempt.unsplit_reason and self._request.facts.generates:
                metrics.unsplit_counter(attempt.unsplit_reason).inc()
