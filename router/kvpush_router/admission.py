"""The bounded queue in which requests wait for room. Waiting here holds no KV; waiting on an engine would."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from kvpush_router.errors import Refusal
from kvpush_router.picker import Busy
from kvpush_router.settings import MAX_QUEUED_BYTES, Settings

T = TypeVar("T")


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._waiting: dict[asyncio.Event, None] = {}  # in order of arrival
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    async def admit(self, place: Callable[[], T], size: int, may_overtake: bool) -> T:
        """Calls `place` until it does not raise Busy, first come first served.

        A request that needs no handoff may overtake, since those that wait may be waiting only for room for one.
        """
        if may_overtake or not self._waiting:
            try:
                return place()
            except Busy:
                pass
        if len(self._waiting) >= self._settings.max_queued_requests or self._bytes + size > MAX_QUEUED_BYTES:
            raise Refusal(429, "Every engine is busy and the router's queue is full. Try again shortly.")
        turn = asyncio.Event()
        self._waiting[turn] = None
        self._bytes += size
        try:
            async with asyncio.timeout(self._settings.queue_seconds):
                while True:
                    await turn.wait()
                    turn.clear()
                    try:
                        return place()
                    except Busy:
                        continue
        except TimeoutError:
            waited = f"{self._settings.queue_seconds:g} s"
            raise Refusal(429, f"No engine had room within {waited}. Try again shortly.") from None
        finally:
            del self._waiting[turn]
            self._bytes -= size
            self.wake()

    def wake(self) -> None:
        """Call when there may be room. The first in line tries, and wakes the next as it leaves."""
        if self._waiting:
            next(iter(self._waiting)).set()
