"""How long a handoff waits in each of its phases.

A phase starts with an allowance: a fixed part, plus a part for each token that this router has sent the endpoint. When
that runs out, the router asks the endpoint for the leg's progress. Only the endpoint knows its queue, which other
routers fill too.

- A leg that is moving is waited for without limit, so a deadline ends a hang and does not hurry a slow endpoint.
- One that is queued is waited for until the queue timeout. The client then gets a 429, and nothing is blamed.
"""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvpush_connector.contract import Progress
from kvpush_router.clock import ResponsiveClock
from kvpush_router.errors import NoRoom
from kvpush_router.fleet.pairs import Pair
from kvpush_router.request.client import EndpointClient
from kvpush_router.request.legs import LegFailed
from kvpush_router.request.response import Response
from kvpush_router.scheduling.outcome import HandoffFailed
from kvpush_router.scheduling.placement import Reason
from kvpush_router.settings import Settings

# Far slower than any GPU or link in use.
PREFILL_SECONDS_PER_TOKEN = 0.005
TRANSFER_SECONDS_PER_TOKEN = 0.001
FIRST_CONTACT_FACTOR = 3  # a new pair must shake hands in both directions
LAST_CHANCE_SECONDS = 0.25
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.015, 0.25


@dataclass(slots=True)
class Deadlines:
    settings: Settings
    client: EndpointClient
    clock: ResponsiveClock
    pair: Pair
    attempt_id: str
    prefill_due_at: float = 0.0

    async def wait_for_cache_check(self, decode: asyncio.Task[Response]) -> bool:
        """Waits until decode has looked in its cache. Returns true if it serves alone, and false if it wants the KV."""
        pause, give_up_at = FIRST_POLL_SECONDS, self.clock.now() + self.settings.handoff_seconds
        while not await self._any_ends([decode], pause):
            progress = await self.client.progress(self.pair.decode, self.attempt_id)
            if progress is Progress.GENERATING or decode.done():
                break
            if progress is Progress.WAITING or self.clock.now() > give_up_at:
                return False
            pause = min(2 * pause, LONGEST_POLL_SECONDS)
        return True

    async def wait_for_prefill(self, legs: list[asyncio.Task[Any]]) -> None:
        """Waits until one of the legs has ended. Raises LegFailed if prefill is overdue and shows no progress."""
        allowance = self.settings.handoff_seconds + PREFILL_SECONDS_PER_TOKEN * self.pair.prefill.handoff_tokens
        self.prefill_due_at = self.clock.now() + allowance
        queued_at, was_unheard = self.clock.now(), False
        while not await self._any_ends(legs, allowance):
            allowance = self.settings.handoff_seconds
            progress = await self.client.progress(self.pair.prefill, self.attempt_id)
            if progress is Progress.HELD_BACK:
                # Prefill holds the prompt back until decode has room. If decode has, then the two cannot talk.
                progress = await self.client.progress(self.pair.decode, self.attempt_id)
                if progress is not Progress.QUEUED:
                    if was_unheard:
                        raise LegFailed(HandoffFailed(Reason.TRANSFER_TIMEOUT))
                    was_unheard = True
                    continue
            if progress is Progress.QUEUED:
                self._check_time_in_queue(queued_at)
            elif progress is not Progress.PREFILLING:
                # Prefill does not know a request that it has just finished, so its answer may be on the way.
                if await self._any_ends(legs, LAST_CHANCE_SECONDS):
                    return
                raise LegFailed(HandoffFailed(Reason.PREFILL_TIMEOUT))

    def transfer_allowance(self) -> float:
        fixed = self.settings.handoff_seconds * (1 if self.pair.health.has_met else FIRST_CONTACT_FACTOR)
        return fixed + TRANSFER_SECONDS_PER_TOKEN * self.pair.decode.handoff_tokens

    async def wait_for_transfer(self, decode: asyncio.Task[Response], allowance: float) -> None:
        """Waits until decode has answered or is generating. Raises LegFailed if its KV is overdue and not moving."""
        queued_at = self.clock.now()
        previous: Progress | None = None
        while not await self._any_ends([decode], allowance):
            progress = await self.client.progress(self.pair.decode, self.attempt_id)
            if progress is Progress.GENERATING or decode.done():
                return
            if progress is Progress.RECEIVING:
                queued_at, previous, allowance = self.clock.now(), None, self.settings.handoff_seconds
                continue
            # A write gets one whole allowance after decode has found room for it. An unknown request gets one too,
            # because it may have just finished.
            if progress is Progress.QUEUED:
                self._check_time_in_queue(queued_at)
            elif previous is not Progress.QUEUED and not (progress is Progress.UNKNOWN and previous is None):
                raise LegFailed(HandoffFailed(Reason.TRANSFER_TIMEOUT))
            previous = progress

    def _check_time_in_queue(self, queued_at: float) -> None:
        if self.clock.now() - queued_at > self.settings.queue_seconds:
            raise NoRoom(self.settings.queue_seconds)

    async def _any_ends(self, legs: list[asyncio.Task[Any]], seconds: float) -> bool:
        """This runs several times for each request, and `asyncio.wait` would cost twice as much."""
        loop, due_at = asyncio.get_running_loop(), self.clock.now() + seconds
        while not any(map(asyncio.Task.done, legs)):
            if (left := due_at - self.clock.now()) <= 0:
                return False
            woken = loop.create_future()
            wake = partial(_wake, woken)
            timer = loop.call_later(left, wake)
            for leg in legs:
                leg.add_done_callback(wake)
            try:
                await woken
            finally:
                timer.cancel()
                for leg in legs:
                    leg.remove_done_callback(wake)
        return True


def _wake(woken: asyncio.Future[None], _: object = None) -> None:
    if not woken.done():
        woken.set_result(None)
