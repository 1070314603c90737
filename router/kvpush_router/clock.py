"""A clock that nearly stops while the router's event loop is stalled.

A router that is short of CPU reads its engines' answers late. By an ordinary clock every timeout would then run out,
and it would conclude that all its engines had died. So whatever judges an engine or a client is timed by this one.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

TICK_SECONDS = 0.1
LONGEST_TICK_SECONDS = 0.15  # all that one turn of a stalled loop counts for


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    """Waits for the event, by the ordinary clock. `asyncio.wait_for` can swallow a cancellation."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class ResponsiveClock:
    def __init__(self) -> None:
        self._ticked_at = self._at_last_tick = time.monotonic()

    def now(self) -> float:
        return self._at_last_tick + min(time.monotonic() - self._ticked_at, LONGEST_TICK_SECONDS)

    async def run(self) -> NoReturn:
        while True:
            self._at_last_tick, self._ticked_at = self.now(), time.monotonic()
            await asyncio.sleep(TICK_SECONDS)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Is `asyncio.timeout`, by this clock."""
        loop, due_at = asyncio.get_running_loop(), self.now() + seconds

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := due_at - self.now()) > 0:
                timer = loop.call_later(left, check)
            else:
                timeout.reschedule(0)

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(seconds, check)
            try:
                yield
            finally:
                timer.cancel()
