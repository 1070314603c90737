"""How long a handoff waits in each of its phases.

A phase starts with an allowance: a fixed part, plus a part for each token that its endpoint has queued. When that runs
out, the router asks the endpoint for the leg's progress, and waits on for as long as the leg is queued or moving. So a
deadline ends a hang, and does not hurry a slow endpoint. Only arriving KV extends the wait without limit: prefill and a
queued decode get at most the queue timeout more.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from kvpush_connector.contract import Progress
from kvpush_router.execution.client import EndpointClient, Response
from kvpush_router.execution.legs import LegFailed
from kvpush_router.fleet.pairs import Pair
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
    pair: Pair
    attempt_id: str
    prefill_due_at: float = 0.0

    async def wait_for_cache_check(self, decode: asyncio.Task[Response]) -> bool:
        """Waits until decode has looked in its cache. Returns true if it serves alone, and false if it wants the KV."""
        pause, give_up_at = FIRST_POLL_SECONDS, time.monotonic() + self.settings.handoff_seconds
        while not await _any_ends([decode], pause):
            progress = await self.client.progress(self.pair.decode, self.attempt_id)
            if progress is Progress.GENERATING or decode.done():
                break
            if progress is Progress.WAITING or time.monotonic() > give_up_at:
                return False
            pause = min(2 * pause, LONGEST_POLL_SECONDS)
        return True

    async def wait_for_prefill(self, legs: list[asyncio.Task[Any]]) -> None:
        """Waits until one of the legs has ended. Raises LegFailed if prefill is overdue and shows no progress."""
        allowance = self.settings.handoff_seconds + PREFILL_SECONDS_PER_TOKEN * self.pair.prefill.handoff_tokens
        self.prefill_due_at = time.monotonic() + allowance
        give_up_at = self.prefill_due_at + self.settings.queue_seconds
        while not await _any_ends(legs, allowance):
            progress = await self.client.progress(self.pair.prefill, self.attempt_id)
            if progress not in (Progress.PREFILLING, Progress.QUEUED) or time.monotonic() > give_up_at:
                # Prefill does not know a request that it has just finished, so its answer may be on the way.
                if await _any_ends(legs, LAST_CHANCE_SECONDS):
                    return
                raise LegFailed(Reason.PREFILL_TIMEOUT)
            allowance = self.settings.handoff_seconds

    def transfer_allowance(self) -> float:
        fixed = self.settings.handoff_seconds * (1 if self.pair.health.has_met else FIRST_CONTACT_FACTOR)
        return fixed + TRANSFER_SECONDS_PER_TOKEN * self.pair.decode.handoff_tokens

    async def wait_for_transfer(self, decode: asyncio.Task[Response], allowance: float) -> None:
        """Waits until decode has answered or is generating. Raises LegFailed if its KV is overdue and not moving."""
        give_up_at, previous = time.monotonic() + self.settings.queue_seconds, None
        while not await _any_ends([decode], allowance):
            progress = await self.client.progress(self.pair.decode, self.attempt_id)
            if progress is Progress.GENERATING or decode.done():
                return
            if progress is Progress.RECEIVING:
                give_up_at, previous = time.monotonic() + self.settings.queue_seconds, None
                allowance = self.settings.handoff_seconds
                continue
            # A write gets one whole allowance after decode has found room for it. An unknown request gets one too,
            # because it may have just finished.
            may_wait = Progress.QUEUED in (previous, progress) or (progress is Progress.UNKNOWN and previous is None)
            if not may_wait or time.monotonic() > give_up_at:
                raise LegFailed(Reason.TRANSFER_TIMEOUT)
            previous = progress


async def _any_ends(legs: list[asyncio.Task[Any]], seconds: float) -> bool:
    ended, _ = await asyncio.wait(legs, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return bool(ended)
