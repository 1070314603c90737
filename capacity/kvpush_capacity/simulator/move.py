"""One simulated move of a cached prefix. Each end acts only between its steps, as the connector does."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.jobs import Job

if TYPE_CHECKING:
    from kvpush_capacity.simulator.engine import Engine

ROOM_POLL_SECONDS = 0.05


@dataclass
class Move:
    events: Events
    lender: "Engine"
    borrower: "Engine"
    job: Job  # on the borrower, which waits for it
    found_tokens: int = 0
    tokens: int = 0  # those of them that the borrower lacks

    def start(self) -> None:
        self.job.is_moving = True
        self.lender.between_steps(self._look_up)

    def _look_up(self) -> None:
        self.found_tokens = self.lender.cache.hit(self.job.traced.spans)
        self.events.after(0, partial(self.borrower.between_steps, self._allocate))

    def _allocate(self) -> None:
        cache, spans = self.borrower.cache, self.job.traced.spans
        cache.insert(spans, own := cache.hit(spans))
        self.tokens = self.found_tokens - own
        if self.tokens <= 0:
            self.job.is_moving = False
        elif cache.used + self.found_tokens > cache.capacity:
            self.events.after(ROOM_POLL_SECONDS, partial(self.borrower.between_steps, self._allocate))
        else:
            cache.grow(self.tokens)
            # The ranks say that they are ready with the output of the step after the one under way.
            arm = partial(self.events.after, 0, partial(self.borrower.between_steps, self._write))
            self.events.after(0, partial(self.borrower.between_steps, arm))

    def _write(self) -> None:
        seconds = self.lender.push(self.tokens) + self.borrower.hardware.landing_seconds
        self.events.after(seconds, partial(self.borrower.between_steps, self._land))

    def _land(self) -> None:
        self.borrower.cache.grow(-self.tokens)
        self.borrower.cache.insert(self.job.traced.spans, self.found_tokens)
        self.lender.give_up_copy(self.job)
        self.job.is_moving = False
