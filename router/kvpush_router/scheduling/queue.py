"""The bounded, first-come-first-served queue of requests that wait for room.

Requests wait here and not on an engine, because a request that waits on an engine may hold KV. Those that are too late
for the objectives have a line of their own, so that they hold up nobody who is not.
"""

from collections.abc import Callable

from kvpush_router.errors import Overloaded
from kvpush_router.settings import MAX_QUEUED_BYTES

Waker = Callable[[], None]  # tells one waiting request to ask the scheduler again


class Queue:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._on_time: dict[Waker, int] = {}  # the size of each body, in order of arrival
        self._late: dict[Waker, int] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._on_time) + len(self._late)

    def join(self, waker: Waker, size: int) -> None:
        if len(self) >= self._max_requests or self._bytes + size > MAX_QUEUED_BYTES:
            raise Overloaded("Every engine is busy and the router's queue is full. Try again shortly.")
        self._on_time[waker] = size
        self._bytes += size

    def note_late(self, waker: Waker) -> None:
        if waker in self._on_time:
            self._late[waker] = self._on_time.pop(waker)
            self.wake_first()

    def leave(self, waker: Waker) -> None:
        """Takes a request out, and gives the next one its turn."""
        self._bytes -= (self._late if waker in self._late else self._on_time).pop(waker)
        self.wake_first()

    def wake_first(self) -> None:
        """Lets the first request in each line ask again. Call this whenever there may be room."""
        for line in (self._on_time, self._late):
            if line:
                next(iter(line))()
