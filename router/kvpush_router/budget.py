"""One budget for all the bytes of requests and answers that the router is reading, holding and sending.

Each holder has a `Lease`. There are two ways to make one larger:

- `try_grow` is for bytes that have arrived, and never waits. If it fails, the caller refuses or does without.
- `reserve` is for a large body, and waits in line. The whole size is taken before the upload goes on, so that half-read
  bodies cannot fill the budget and wait for each other. A share is kept back, so small requests always have room.

A running stream keeps its request only in case it must be resumed. Such a lease is *optional*: when room is short, the
largest are taken back, and those streams go on without that protection.
"""

import asyncio
from collections.abc import Callable

from kvpush_router.errors import Overloaded

# This share of the budget is only for small requests. As much again is kept from large bodies, for answers. Optional
# leases of up to this share are taken back only for small requests.
KEPT_BACK = 1 / 8
MOST_WAITING = 32  # each holds its connection's buffers, and perhaps the start of its body
NO_MEMORY = "The router has no memory for this request now. Try again shortly."


class Budget:
    def __init__(self, total_bytes: int) -> None:
        self.used = 0
        self._total, self._kept_back = total_bytes, int(total_bytes * KEPT_BACK)
        self._optional: dict[Lease, Callable[[], None]] = {}  # each with what makes its holder let go
        self._optional_bytes = 0
        self._line, self._waiting, self._freed = asyncio.Lock(), 0, asyncio.Event()

    def _make_room(self, size: int, kept_back: int) -> bool:
        """Takes optional leases back until `size` more bytes fit. If that would not be enough, it takes none."""
        limit = self._total - kept_back - size
        if self.used - max(0, self._optional_bytes - min(kept_back, self._kept_back)) > limit:
            return False
        while self.used > limit:
            largest = max(self._optional, key=lambda lease: lease.size)
            self._optional[largest]()
            largest.release()
        return True


class Lease:
    def __init__(self, budget: Budget) -> None:
        self.size, self._budget = 0, budget

    def try_grow(self, more: int, may_take_last: bool = True) -> bool:
        """Without `may_take_last`, it leaves what is kept back.

        An optional lease may be taken back to make room for its own growth, which then fails.
        """
        kept_back = 0 if may_take_last else self._budget._kept_back
        was_optional = self in self._budget._optional
        if not self._budget._make_room(more, kept_back) or was_optional != (self in self._budget._optional):
            return False
        self.resize(self.size + more)
        return True

    async def reserve(self, size: int, most_seconds: float) -> None:
        """Waits until the lease can have that size. Raises Overloaded."""
        budget = self._budget
        if budget._waiting >= MOST_WAITING:
            raise Overloaded(NO_MEMORY)
        budget._waiting += 1
        try:
            async with asyncio.timeout(most_seconds), budget._line:
                while not budget._make_room(size - self.size, 2 * budget._kept_back):
                    budget._freed.clear()
                    await budget._freed.wait()
                self.resize(size)
        except TimeoutError:
            raise Overloaded(NO_MEMORY) from None
        finally:
            budget._waiting -= 1

    def make_optional(self, let_go: Callable[[], None]) -> None:
        self._budget._optional[self] = let_go
        self._budget._optional_bytes += self.size
        self._budget._freed.set()

    def make_required(self) -> None:
        if self._budget._optional.pop(self, None):
            self._budget._optional_bytes -= self.size

    def resize(self, size: int) -> None:
        """Sets the size, whether or not there is room."""
        budget, change, self.size = self._budget, size - self.size, size
        budget.used += change
        if self in budget._optional:
            budget._optional_bytes += change
        if change < 0:
            budget._freed.set()

    def release(self) -> None:
        self.make_required()
        self.resize(0)
