"""A request on a simulated engine, and the batch of those that are streaming."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpush_lab.traces import TracedRequest

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Job:
    traced: TracedRequest
    on_token: Callable[["Job"], None]  # called for the first and the last
    decode_leg: "Job | None" = None  # set on a prefill leg
    awaits_kv: bool = False
    goes_first: bool = False
    id: str = field(default_factory=lambda: str(next(_ids)))
    has_room: bool = False
    on_room: Callable[[], None] | None = None
    scheduled_tokens: int = 0  # of its prompt, like the next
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


class Batch:
    """Each of its jobs gets one token in every step. So a step is only counted, and costs the same for any number."""

    def __init__(self) -> None:
        self.scheduled_steps = self.ended_steps = 0
        self.jobs: dict[
            Job, int
        ] = {}  # the number of steps that will have ended with each one's last, the oldest first
        self.tokens: dict[str, int] = {}  # 1 for the id of each job that is in the next step
        self._last_steps: defaultdict[int, list[Job]] = defaultdict(list)

    def add(self, job: Job, steps: int) -> None:
        job.batch, job.first_step, self.tokens[job.id] = self, self.scheduled_steps, 1
        self.jobs[job] = self.scheduled_steps + steps
        self._last_steps[self.jobs[job]].append(job)

    def remove(self, job: Job) -> int:
        """Returns how many steps it had been scheduled for."""
        job.own_outputs, job.batch, last = job.output_tokens, None, self.jobs.pop(job)
        self._last_steps[last].remove(job)
        self.tokens.pop(job.id, None)
        return min(last, self.scheduled_steps) - job.first_step

    def schedule_step(self) -> None:
        self.scheduled_steps += 1
        for job in self._last_steps.get(self.scheduled_steps, ()):
            del self.tokens[job.id]

    def end_step(self) -> list[Job]:
        """Returns the jobs that have had their last token. The caller removes them."""
        self.ended_steps += 1
        self._last_steps.pop(self.ended_steps - 1, None)
        return list(self._last_steps.get(self.ended_steps, ()))
