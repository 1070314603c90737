"""The bounded queue of requests that wait for room.

Requests wait here and not on an engine, because a request that waits on an engine may hold KV, and cannot be overtaken.

Tenants take turns as `shares` says. Without tenants, all requests belong to one. A tenant's requests go by their
priority, and then in order of arrival. Those that are too late for the objectives have a line of their own, so that
they hold up none of that tenant's requests that are not.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from kvpush_router.scheduling.shares import Shares

_place = attrgetter("priority", "number")


@dataclass(eq=False, slots=True)
class Waiter:
    """One waiting request."""

    wake: Callable[[], None]  # tells it to ask the scheduler again, or to see that it has been shed
    tenant: str
    priority: int  # the lowest goes first, as in vLLM
    size: int  # of its body
    number: int = 0
    is_late: bool = False
    is_shed: bool = False  # it has been put out of a full queue


@dataclass(slots=True)
class _Lines:
    """One tenant's waiting requests."""

    on_time: list[Waiter] = field(default_factory=list)
    late: list[Waiter] = field(default_factory=list)
    size: int = 0

    def __len__(self) -> int:
        return len(self.on_time) + len(self.late)

    def add(self, waiter: Waiter) -> None:
        bisect.insort(self.late if waiter.is_late else self.on_time, waiter, key=_place)
        self.size += waiter.size

    def remove(self, waiter: Waiter) -> None:
        line = self.late if waiter.is_late else self.on_time
        del line[bisect.bisect_left(line, _place(waiter), key=_place)]
        self.size -= waiter.size


class Queue:
    def __init__(self, max_requests: int, max_bytes: int, shares: Shares) -> None:
        self._max_requests, self._max_bytes, self._shares = max_requests, max_bytes, shares
        self._lines: dict[str, _Lines] = {}  # of the tenants that have a request waiting
        self._count = self._bytes = 0
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return self._count

    def counts(self) -> dict[str, int]:
        return {tenant: len(lines) for tenant, lines in self._lines.items()}

    def has(self, tenant: str) -> bool:
        return tenant in self._lines

    def is_turn_of(self, tenant: str) -> bool:
        """Whether no tenant that is waiting has had less for its weight than this one."""
        standing = self._shares.standing
        return all(standing(tenant) <= standing(other) for other in self._lines)

    def join(self, waiter: Waiter) -> None:
        """If the queue is then too full, the tenant with the most of it for its weight loses its last request."""
        waiter.number = next(self._numbers)
        lines = self._lines.setdefault(waiter.tenant, _Lines())
        lines.add(waiter)
        self._count, self._bytes = self._count + 1, self._bytes + waiter.size
        while self._count > self._max_requests:
            self._shed(len)
        while self._bytes > self._max_bytes:
            self._shed(attrgetter("size"))
        if lines.on_time[:1] == [waiter] and self._count > 1:
            self.wake_first()

    def note_late(self, waiter: Waiter) -> None:
        if not waiter.is_late:
            lines = self._lines[waiter.tenant]
            lines.remove(waiter)
            waiter.is_late = True
            lines.add(waiter)
            self.wake_first()

    def leave(self, waiter: Waiter) -> None:
        """Takes a request out, and gives the next one its turn."""
        if not waiter.is_shed:
            self._remove(waiter)
            self.wake_first()

    def wake_first(self) -> None:
        """Lets the requests whose turn it is ask again. Call this whenever there may be room."""
        if self._lines:
            lines = self._lines[min(self._lines, key=self._shares.standing)]
            for waiter in (*lines.on_time[:1], *lines.late[:1]):
                waiter.wake()

    def _shed(self, amount: Callable[[_Lines], int]) -> None:
        lines = self._lines[max(self._lines, key=lambda each: amount(self._lines[each]) / self._shares.weight(each))]
        last = max((*lines.on_time[-1:], *lines.late[-1:]), key=_place)
        self._remove(last)
        last.is_shed = True
        last.wake()

    def _remove(self, waiter: Waiter) -> None:
        lines = self._lines[waiter.tenant]
        lines.remove(waiter)
        self._count, self._bytes = self._count - 1, self._bytes - waiter.size
        if not lines:
            del self._lines[waiter.tenant]
