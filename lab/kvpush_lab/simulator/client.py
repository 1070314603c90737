"""What a simulated client sees of one request."""

from collections.abc import Callable

from kvpush_lab.goodput import Served
from kvpush_lab.simulator.events import Events
from kvpush_lab.simulator.jobs import Job


class Client:
    def __init__(self, events: Events, asked_at: float, on_end: Callable[[Served], None]) -> None:
        self.how = "unsplit"
        self._events, self._on_end, self._asked_at, self._first_at = events, on_end, asked_at, 0.0

    def on_token(self, job: Job) -> None:
        self._first_at = self._first_at or self._events.now
        if job.output_tokens == job.traced.answer_tokens:
            tpot = (self._events.now - self._first_at) / max(1, job.traced.answer_tokens - 1)
            self._on_end(Served(self._first_at - self._asked_at, tpot, self.how))
