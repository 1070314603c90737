"""Reads an engine's stream: takes its marks out, and holds events back until a mark commits them. It does no I/O.

`kvpush_connector.journal` describes the marks. A stream that has none, from a plain vLLM, passes in whole events.
"""

from collections.abc import Callable

from kvpush_connector import journal
from kvpush_connector.journal import MARK_END, MARK_START, Fault
from kvpush_router.codecs.sse import EVENT_END

STEP_START, NEWLINE = MARK_START + journal.STEP, ord("\n")


class MarkedStream:
    def __init__(self) -> None:
        self.steps = bytearray()  # those that have been committed, as JSON, each with a comma after it
        # Once the steps are longer than what has been paid for, `on_growth` is called.
        self.paid_bytes = 0
        self.on_growth: Callable[[MarkedStream], None] | None = None
        self.is_journalled = False  # so that every event that has been returned belongs to one of the steps
        self.commits = 0  # how many steps it has had, with the end as one more
        self.step_tokens = 0  # in those steps
        self.is_complete = False
        self.fault: Fault | None = None
        self.receipt: bytearray | None = None
        self.plain_events = 0  # how many have passed with no mark
        self._held = bytearray()
        self._searched = 0  # how much of what is held is known to start no mark

    def pass_step(self, chunk: bytes, try_write: Callable[[bytes], bool]) -> bool:
        """A shortcut for a chunk that is one whole step, as nearly all are. If it returns false, `feed` the chunk."""
        events, is_step, rest = chunk.partition(STEP_START)
        is_one_step = is_step and rest.find(b"\n") == len(rest) - 2 > 0 and rest[-1] == NEWLINE
        if self._held or self.fault or not is_one_step or MARK_START in events or not try_write(events):
            return False
        self._commit(rest[:-2])
        return True

    def feed(self, chunk: bytes) -> bytes:
        """Returns the events that the client may now have. After a fault that is not the request's, there are none."""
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

    def _commit(self, step: bytes | bytearray) -> None:
        self.steps += step + b","
        self.commits += 1
        self.step_tokens += 1 + step.count(b",", 0, step.find(b"]"))  # a step starts with the list of its tokens
        if len(self.steps) > self.paid_bytes and self.on_growth:
            self.on_growth(self)

    def _read_mark(self, kind: bytearray, payload: bytearray, events_before: bytearray) -> bytearray | bytes:
        if kind == journal.STEP:
            self._commit(payload)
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
