"""One budget for all the bytes of requests and answers that the router is reading, holding and sending.

Each holder has a `Lease`. There are two ways to make one larger:

- `try_grow` is for bytes that have arrived, and never waits. If it fails, the caller refuses or does without.
- `reserve` is for a large body, and waits in line. The whole size is taken before the upload goes on, so that half-read
  bodies cannot fill the budget and wait for each other. A share is kept back, so small requests always have room.

A running stream keeps its request only in case it must be resumed. Such a lease is *optional*: when room is short it is
taken back, and that stream goes on without the protection. So is the lease of a client that does not read, which is
then cut off. Of the tenants that have such leases, the one that holds the most loses its largest first, and its readers
only when it has nothing else to lose.

A tenant's required leases may take only a part of the budget, and its large bodies wait in a line of their own first.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable

from kvpush_router.errors import Overloaded

# This share of the budget is only for small requests. As much again is kept from large bodies, for answers. Optional
# leases of up to this share are taken back only for small requests.
KEPT_BACK = 1 / 8
TENANTS_PART = 1 / 2  # for its large bodies. Its small ones may add as much as is kept back
MOST_WAITING = 32  # of one tenant. Each holds its connection's buffers, and perhaps the start of its body
NO_MEMORY = "The router has no memory for this request now. Try again shortly."


class Budget:
    def __init__(self, total_bytes: int) -> None:
        self.used = 0
        self._total, self._kept_back = total_bytes, int(total_bytes * KEPT_BACK)
        self._optional: dict[Lease, Callable[[], None]] = {}  # each with what makes its holder let go
        self._optional_bytes = Counter[str]()  # by tenant
        self._line, self._freed = asyncio.Lock(), asyncio.Event()
        self._required, self._waiting = Counter[str](), Counter[str]()  # by tenant, as is the next
        self._own_lines: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def _is_within_part(self, tenant: str, more: int, beyond: int = 0) -> bool:
        return not tenant or self._required[tenant] + more <= TENANTS_PART * self._total + beyond

    async def _until(self, has_room: Callable[[], bool]) -> None:
        while not has_room():
            self._freed.clear()
            await self._freed.wait()

    def _make_room(self, size: int, kept_back: int) -> bool:
        """Takes optional leases back until `size` more bytes fit. If that would not be enough, it takes none."""
        limit = self._total - kept_back - size
        if self.used <= limit:
            return True
        if self.used - max(0, self._optional_bytes.total() - min(kept_back, self._kept_back)) > limit:
            return False
        while self.used > limit:
            tenant = max(+self._optional_bytes, key=lambda each: self._optional_bytes[each] + self._required[each])
            own = (each for each in self._optional if each._tenant == tenant and each.size)
            largest = max(own, key=lambda lease: (not lease.is_for_reader, lease.size))
            self._optional[largest]()
            largest.release()
        return True


class Lease:
    def __init__(self, budget: Budget, tenant: str = "", is_for_reader: bool = False) -> None:
        self.size, self.is_for_reader, self._budget, self._tenant = 0, is_for_reader, budget, tenant

    def try_grow(self, more: int, may_take_last: bool = True) -> bool:
        """Without `may_take_last`, it leaves what is kept back.

        An optional lease may be taken back to make room for its own growth, which then fails.
        """
        kept_back = 0 if may_take_last else self._budget._kept_back
        was_optional = self in self._budget._optional
        if not (was_optional or self._budget._is_within_part(self._tenant, more, self._budget._kept_back)):
            return False
        if not self._budget._make_room(more, kept_back) or was_optional != (self in self._budget._optional):
            return False
        self.resize(self.size + more)
        return True

    async def reserve(self, size: int, most_seconds: float) -> None:
        """Waits until the lease can have that size. Raises Overloaded."""
        budget, tenant = self._budget, self._tenant
        if budget._waiting[tenant] >= MOST_WAITING:
            raise Overloaded(NO_MEMORY)
        budget._waiting[tenant] += 1
        try:
            async with asyncio.timeout(most_seconds), budget._own_lines[tenant]:
                await budget._until(lambda: budget._is_within_part(tenant, size - self.size))
                async with budget._line:
                    await budget._until(lambda: budget._make_room(size - self.size, 2 * budget._kept_back))
                    self.resize(size)
        except TimeoutError:
            raise Overloaded(NO_MEMORY) from None
        finally:
            budget._waiting[tenant] -= 1

    def make_optional(self, let_go: Callable[[], None]) -> None:
        self._budget._optional[self] = let_go
        self._budget._optional_bytes[self._tenant] += self.size
        self._budget._required[self._tenant] -= self.size
        self._budget._freed.set()

    def make_required(self) -> None:
        if self._budget._optional.pop(self, None):
            self._budget._optional_bytes[self._tenant] -= self.size
            self._budget._required[self._tenant] += self.size

    def resize(self, size: int) -> None:
        """Sets the size, whether or not there is room."""
        budget, change, self.size = self._budget, size - self.size, size
        if not change:
            return
        budget.used += change
        if self in budget._optional:
            budget._optional_bytes[self._tenant] += change
        else:
            budget._required[self._tenant] += change
        if change < 0:
            budget._freed.set()

    def release(self) -> None:
        self.make_required()
        self.resize(0)
