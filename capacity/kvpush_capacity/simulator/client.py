"""What a simulated client sees of one request."""

from collections.abc import Callable

from kvpush_capacity.goodput import Served
from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.jobs import Job


class Client:
    def __init__(self, events: Events, on_end: Callable[[Served], None]) -> None:
        self.how = "unsplit"
        self.answer: Job | None = None  # on its engine, once it has been placed
        self._events, self.on_end, self._asked_at, self._first_at = events, on_end, events.now, 0.0

    def on_token(self, job: Job) -> None:
        self._first_at = self._first_at or self._events.now
        if job.output_tokens == job.traced.answer_tokens:
            self.on_end(self.so_far())

    def so_far(self) -> Served:
        """What it would have seen if it left now."""
        if not (self._first_at and self.answer):
            return Served()
        tpot = (self._events.now - self._first_at) / max(1, self.answer.output_tokens - 1)
        return Served(self._first_at - self._asked_at, tpot, self.how)
