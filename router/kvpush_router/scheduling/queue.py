"""The bounded queue of requests that wait for room.

Requests wait here and not on an engine, because a request that waits on an engine may hold KV, and cannot be moved.

Tenants take turns as `fair_share` says. Without tenants, all requests belong to one. A tenant's requests go by their
priority, and then in order of arrival, in three lines. In an overload that makes clients give up, the newest go first.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter

from kvpush_router.scheduling.fair_share import FairShare
from kvpush_router.scheduling.load import FEW
from kvpush_router.scheduling.load_estimate import Ratio

MANY_LEAVE = 0.2
_place = attrgetter("priority", "number")


class Line(Enum):
    APART = auto()  # these wait for one endpoint, or for very much room, so they hold up no request of any tenant
    LATE = auto()  # for the objectives. These hold up none of their tenant's requests that are not
    ON_TIME = auto()


@dataclass(eq=False, slots=True)
class Waiter:
    """One waiting request."""

    wake: Callable[[], None]  # tells it to ask the scheduler again, or to see that it has been shed
    tenant: str
    priority: int  # the lowest goes first, as in vLLM
    size: int  # of its body
    needs_handoff: bool = True
    line: Line = Line.ON_TIME
    number: int = 0
    is_shed: bool = False  # it has been put out of a full queue


class _Lines:
    """One tenant's waiting requests."""

    def __init__(self) -> None:
        self.by_kind: dict[Line, list[Waiter]] = {line: [] for line in Line}
        self.apart, self.late, self.on_time = self.by_kind.values()
        self.size = 0

    def __len__(self) -> int:
        return len(self.apart) + len(self.on_time) + len(self.late)

    def add(self, waiter: Waiter) -> None:
        bisect.insort(self.by_kind[waiter.line], waiter, key=_place)
        self.size += waiter.size

    def remove(self, waiter: Waiter) -> None:
        line = self.by_kind[waiter.line]
        del line[bisect.bisect_left(line, _place(waiter), key=_place)]
        self.size -= waiter.size


class Queue:
    def __init__(self, max_requests: int, max_bytes: int, fair_share: FairShare) -> None:
        self._max_requests, self._max_bytes, self._fair_share = max_requests, max_bytes, fair_share
        self._lines: dict[str, _Lines] = {}  # of the tenants that have a request waiting
        self._count = self._bytes = 0
        self._numbers = itertools.count()
        self._leaving = Ratio(0, 20)  # the share of waits whose client has left with no answer

    def __len__(self) -> int:
        return self._count

    def counts(self) -> dict[str, int]:
        return {tenant: len(lines) for tenant, lines in self._lines.items()}

    def has(self, tenant: str) -> bool:
        return tenant in self._lines

    def first_of(self, tenant: str) -> Waiter | None:
        lines = self._lines.get(tenant)
        return lines.on_time[0] if lines and lines.on_time else None

    def is_turn_of(self, tenant: str) -> bool:
        """Whether no tenant that is waiting has had less for its weight than this one."""
        standing = self._fair_share.standing
        return all(standing(tenant) <= standing(other) for other in self._wanting_turns())

    def join(self, waiter: Waiter) -> None:
        """If the queue is then too full, the tenant with the most of it for its weight loses its last request."""
        waiter.number = next(self._numbers)
        lines = self._lines[waiter.tenant] = self._lines.get(waiter.tenant) or _Lines()
        lines.add(waiter)
        self._count, self._bytes = self._count + 1, self._bytes + waiter.size
        while self._count > self._max_requests:
            self._shed(len)
        while self._bytes > self._max_bytes:
            self._shed(attrgetter("size"))
        if lines.by_kind[waiter.line][:1] == [waiter] and self._count > 1:
            self.wake_first()

    def note_wait_ended(self, has_left: bool, now: float) -> None:
        """Takes each request that was placed after a wait, or whose client left meanwhile."""
        self._leaving.add(has_left, 1, now)

    def note_left_once_placed(self, now: float) -> None:
        """Corrects the note of a wait that ended just before its client left.

        Such a request frees its room at once for the next, which is as old. So hardly any client leaves while it waits.
        """
        self._leaving.add(1, 0, now)

    def move(self, waiter: Waiter, line: Line) -> None:
        """No request goes back to a line that it has left, or two lines' first could wake each other for ever."""
        if line.value < waiter.line.value:
            lines = self._lines[waiter.tenant]
            lines.remove(waiter)
            waiter.line = line
            lines.add(waiter)
            self.wake_first()

    def leave(self, waiter: Waiter) -> None:
        """Takes a request out, and gives the next one its turn."""
        if not waiter.is_shed:
            self._remove(waiter)
            self.wake_first()

    def wake_first(self) -> None:
        """Lets the requests whose turn it is ask again. Call this whenever there may be room."""
        if not self._lines:
            return
        for lines in self._lines.values():
            for waiter in lines.apart[:FEW]:
                waiter.wake()
        if tenants := self._wanting_turns():
            lines = self._lines[min(tenants, key=self._fair_share.standing)]
            for line in filter(None, (lines.on_time, lines.late)):
                self._next_in(line).wake()

    def _next_in(self, line: list[Waiter]) -> Waiter:
        """While clients are leaving, the oldest request would be served just as its own does. So the newest goes."""
        if self._leaving.value < MANY_LEAVE:
            return line[0]
        return line[bisect.bisect_right(line, line[0].priority, key=attrgetter("priority")) - 1]

    def _wanting_turns(self) -> list[str]:
        return [tenant for tenant, lines in self._lines.items() if lines.on_time or lines.late]

    def _shed(self, amount: Callable[[_Lines], int]) -> None:
        lines = self._lines[
            max(self._lines, key=lambda each: amount(self._lines[each]) / self._fair_share.weight(each))
        ]
        last = max((line[-1] for line in lines.by_kind.values() if line), key=_place)
        self._remove(last)
        last.is_shed = True
        last.wake()

    def _remove(self, waiter: Waiter) -> None:
        lines = self._lines[waiter.tenant]
        lines.remove(waiter)
        self._count, self._bytes = self._count - 1, self._bytes - waiter.size
        if not lines:
            del self._lines[waiter.tenant]
