"""The bounded, first-come-first-served queue of requests that wait for room.

Requests wait here and not on an engine, because a request that waits on an engine may hold KV.
"""

from collections.abc import Callable

from kvpush_router.errors import Overloaded

Waker = Callable[[], None]  # tells one waiting request to ask the scheduler again


class Queue:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._waiting: dict[Waker, None] = {}  # in order of arrival

    def __len__(self) -> int:
        return len(self._waiting)

    def join(self, waker: Waker) -> None:
        if len(self._waiting) >= self._max_requests:
            raise Overloaded("Every engine is busy and the router's queue is full. Try again shortly.")
        self._waiting[waker] = None

    def leave(self, waker: Waker) -> None:
        """Takes a request out, and gives the next one its turn."""
        del self._waiting[waker]
        self.wake_first()

    def wake_first(self) -> None:
        """Lets the first request in line ask again. Call this whenever there may be room."""
        if self._waiting:
            next(iter(self._waiting))()
