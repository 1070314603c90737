"""Lets the requests under way finish when the router stops, and ends those that outlast the timeout."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvpush_router.clock import wait_at_most
from kvpush_router.errors import Unservable

SHUTTING_DOWN = "The router is shutting down."


class Drain:
    def __init__(self) -> None:
        self.has_begun = self._is_over = False
        self._requests: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        """Wraps the serving of one request. Raises Unservable if the drain's timeout ends it."""
        if self._is_over:
            raise Unservable(SHUTTING_DOWN)
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._requests.add(timeout)
                yield
        except TimeoutError:
            if timeout.expired():
                raise Unservable(SHUTTING_DOWN) from None
            raise
        finally:
            self._requests.discard(timeout)
            if self.has_begun and not self._requests:
                self._idle.set()

    async def run(self, most_seconds: float) -> None:
        self.has_begun = True
        if self._requests:
            await wait_at_most(most_seconds, self._idle)
        self._is_over = True
        for timeout in self._requests:
            timeout.reschedule(0)
