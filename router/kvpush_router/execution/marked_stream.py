"""Reads an engine's stream: takes its marks out, and holds events back until a mark commits them. It does no I/O.

`kvpush_connector.journal` describes the marks. A stream that has none, from an older engine, passes in whole events.
"""

from kvpush_connector import journal
from kvpush_connector.journal import MARK_END, MARK_START, Fault
from kvpush_router.execution.sse import EVENT_END

STEP_START, NEWLINE = MARK_START + journal.STEP, ord("\n")


class MarkedStream:
    def __init__(self) -> None:
        self.steps = bytearray()  # those that have been committed, as JSON, each with a comma after it
        self.is_journalled = False  # so that every event that has been returned belongs to one of the steps
        self.commits = 0  # how many steps it has had, with the end as one more
        self.is_complete = False
        self.fault: Fault | None = None
        self.receipt: bytearray | None = None
        self.plain_events = 0  # how many have passed with no mark
        self._held = bytearray()
        self._searched = 0  # how much of what is held is known to start no mark

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that the client may now have. After a fault that is not the request's, there are none."""
        if not self._held and self.fault is None:  # nearly every chunk is one whole step, which needs no copy
            events, is_step, rest = chunk.partition(STEP_START)
            if is_step and rest.find(b"\n") == len(rest) - 2 > 0 and rest[-1] == NEWLINE and MARK_START not in events:
                self.steps += rest[:-2] + b","
                self.commits += 1
                return events
        held, events = self._held, b""
        held += chunk
        while not self.has_failed:
            if (start := held.find(MARK_START, self._searched)) < 0:
                events += b"" if self.is_journalled else self._take_whole_events()
                self._searched = max(0, len(held) - len(MARK_START))
                break
            if (end := held.find(MARK_END, start + 1)) < 0:
                self._searched = start
                break
            kind_at = start + len(MARK_START)
            events += self._read_mark(held[kind_at : kind_at + 1], held[kind_at + 1 : end], held[:start])
            del held[: end + len(MARK_END)]
            self._searched = 0
        return events

    @property
    def has_failed(self) -> bool:
        return self.fault is not None and self.fault is not Fault.REQUEST

    def unfinished(self) -> bytes:
        """What a stream with no journal has sent after its last whole event."""
        return b"" if self.is_journalled or self.has_failed else bytes(self._held)

    def _read_mark(self, kind: bytearray, payload: bytearray, events_before: bytearray) -> bytearray | bytes:
        if kind == journal.STEP:
            self.steps += payload + b","
            self.commits += 1
        elif kind == journal.OPEN:
            self.is_journalled = True
        elif kind == journal.END:
            self.commits, self.is_complete = self.commits + 1, True
        elif kind == journal.RECEIPT:
            self.receipt = payload
        elif kind == journal.FAULT:
            self.fault = read_fault(payload.decode())
            if self.has_failed:
                return b"" if self.is_journalled else events_before
            self.is_journalled = False
        return events_before

    def _take_whole_events(self) -> bytes:
        """Returns the held events that are whole. A third line break after one is left, as it may start a mark."""
        end = self._held.rfind(EVENT_END, max(0, self._searched - 1))
        if end < 0:
            return b""
        end += 1 if self._held.endswith(b"\n", 0, end) else len(EVENT_END)
        events = bytes(self._held[:end])
        del self._held[:end]
        self.plain_events += events.count(b"data:")
        return events


def read_fault(name: str) -> Fault:
    """A fault that only a later release knows is a reason to try another engine."""
    return Fault(name) if name in list(Fault) else Fault.DECLINED
