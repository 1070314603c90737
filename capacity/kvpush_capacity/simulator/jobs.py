"""A request on a simulated engine, and the batch of those that are streaming."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpush_capacity.hardware import BLOCK_TOKENS
from kvpush_capacity.traces.requests import Span, TracedRequest
from kvpush_connector.handoff.messages import Anchors

_numbers = itertools.count(1)


@dataclass(eq=False, slots=True)
class Job:
    traced: TracedRequest
    on_token: Callable[["Job"], None]  # called for the first and the last
    on_chunk: Callable[["Job"], object] | None = None  # called for each chunk of its prompt but the last
    decode_leg: "Job | None" = None  # set on a prefill leg
    awaits_kv_from: str = ""  # an engine's name, on a decode leg until its KV has landed
    goes_first: bool = False
    anchors: Anchors | None = None
    new_share: float | None = None
    is_moving: bool = False  # it waits for a prefix from another engine
    id: str = field(default_factory=lambda: str(next(_numbers)))
    has_room: bool = False
    on_room: list[Callable[[], None]] = field(default_factory=list)
    spans: tuple[Span, ...] = ()  # that it pins in the cache
    cached_tokens: int = 0  # of its prompt, like the next two
    scheduled_tokens: int = 0
    finished_tokens: int = 0
    own_outputs: int = 0  # those that it did not get in its present batch
    batch: "Batch | None" = None
    first_step: int = 0  # in that batch

    @property
    def prompt_tokens(self) -> int:
        return self.traced.prompt_tokens

    @property
    def output_tokens(self) -> int:
        return self.own_outputs + (max(0, self.batch.ended_steps - self.first_step) if self.batch else 0)

    @property
    def wanted_outputs(self) -> int:
        return 1 if self.decode_leg else self.traced.answer_tokens

    def spans_so_far(self) -> tuple[Span, ...]:
        """Its prompt, and the answer that it had if it was preempted. A last block is half empty, on average."""
        shared = self.traced.spans
        own = self.prompt_tokens + self.own_outputs - sum(span.tokens for span in shared) + BLOCK_TOKENS // 2
        return *shared, Span(-int(self.id), own)


class Batch:
    """Each of its jobs gets one token in every step. So a step is only counted, and costs the same for any number."""

    def __init__(self) -> None:
        self.scheduled_steps = self.ended_steps = 0
        # For each job, how many steps will have ended with its last. The oldest job comes first.
        self.jobs: dict[Job, int] = {}
        self.tokens: dict[str, int] = {}  # 1 for the id of each job that is in the next step
        self.context_tokens = 0  # of those jobs together
        self._last_steps: defaultdict[int, list[Job]] = defaultdict(list)

    def add(self, job: Job, steps: int) -> None:
        job.batch, job.first_step, self.tokens[job.id] = self, self.scheduled_steps, 1
        self.context_tokens += self._context_of(job)
        self.jobs[job] = self.scheduled_steps + steps
        self._last_steps[self.jobs[job]].append(job)

    def remove(self, job: Job) -> int:
        """Returns how many steps it had been scheduled for."""
        self._schedule_no_more(job)
        job.own_outputs, job.batch, last = job.output_tokens, None, self.jobs.pop(job)
        self._last_steps[last].remove(job)
        return min(last, self.scheduled_steps) - job.first_step

    def schedule_step(self) -> None:
        self.scheduled_steps += 1
        self.context_tokens += len(self.tokens)
        for job in self._last_steps.get(self.scheduled_steps, ()):
            self._schedule_no_more(job)

    def end_step(self) -> list[Job]:
        """Returns the jobs that have had their last token. The caller removes them."""
        self.ended_steps += 1
        self._last_steps.pop(self.ended_steps - 1, None)
        return list(self._last_steps.get(self.ended_steps, ()))

    def _schedule_no_more(self, job: Job) -> None:
        if self.tokens.pop(job.id, None):
            self.context_tokens -= self._context_of(job)

    def _context_of(self, job: Job) -> int:
        return job.scheduled_tokens + 1 + self.scheduled_steps - job.first_step
