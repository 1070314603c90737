"""The bounded, first-come-first-served queue of requests that wait for room.

Requests wait here and not on an engine, because a request that waits on an engine may hold KV.
"""

from collections.abc import Callable

from kvpush_router.errors import Overloaded
from kvpush_router.settings import MAX_QUEUED_BYTES

Waker = Callable[[], None]  # tells one waiting request to ask the scheduler again


class Queue:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._sizes: dict[Waker, int] = {}  # in order of arrival
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def join(self, waker: Waker, size: int) -> None:
        if len(self._sizes) >= self._max_requests or self._bytes + size > MAX_QUEUED_BYTES:
            raise Overloaded("Every engine is busy and the router's queue is full. Try again shortly.")
        self._sizes[waker] = size
        self._bytes += size

    def leave(self, waker: Waker) -> None:
        """Takes a request out, and gives the next one its turn."""
        self._bytes -= self._sizes.pop(waker)
        self.wake_first()

    def wake_first(self) -> None:
        """Lets the first request in line ask again. Call this whenever there may be room."""
        if self._sizes:
            next(iter(self._sizes))()
