"""A model of one paced vLLM: chunked prefill, async scheduling, a prefix cache, preemption, and both legs of a push."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvpush_connector.engine.load_meter import LoadMeter
from kvpush_connector.load_report import LoadReport
from kvpush_lab.serving_model.events import Events
from kvpush_lab.traces import BLOCK_TOKENS, MOST_TOKENS, TracedRequest

_ids = itertools.count()


@dataclass(frozen=True)
class Hardware:
    step_seconds: float = 0.030
    seconds_per_token: float = 0.00015
    chunk_tokens: int = 512
    cache_tokens: int = 32_768
    max_requests: int = 128
    delivery_seconds: float = 0.015  # from the router's choice until the core has the request
    landing_seconds: float = 0.010  # from prefill's last step until decode has the KV


@dataclass(eq=False)
class Job:
    """One request on one engine."""

    traced: TracedRequest
    on_token: Callable[["Job"], None]
    decode_leg: "Job | None" = None  # set on a prefill leg
    awaits_kv: bool = False
    id: str = field(default_factory=lambda: str(next(_ids)))
    has_room: bool = False
    on_room: Callable[[], None] | None = None
    scheduled_tokens: int = 0
    finished_tokens: int = 0
    output_tokens: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.traced.prompt_tokens

    @property
    def last_token(self) -> int:
        """How many tokens it has computed when it ends."""
        return self.prompt_tokens + (0 if self.decode_leg else self.traced.answer_tokens - 1)


class Engine:
    def __init__(self, hardware: Hardware, events: Events) -> None:
        self._hardware, self._events, self._meter = hardware, events, LoadMeter()
        self._waiting, self._running = list[Job](), list[Job]()
        self._held: dict[Job, int] = {}  # the room of each
        self._cached: OrderedDict[int, None] = OrderedDict()  # blocks, the least lately used first
        self._steps_under_way, self._idle_at, self._used = 0, 0.0, 0

    def report(self) -> LoadReport:
        return self._meter.report(self._used, self._events.now)

    def cached_tokens(self, traced: TracedRequest) -> int:
        blocks = sum(1 for _ in itertools.takewhile(self._cached.__contains__, traced.blocks))
        return min(blocks * BLOCK_TOKENS, traced.prompt_tokens - 1)

    def submit(self, job: Job) -> None:
        def arrive() -> None:
            self._meter.request_arrived(job, job.decode_leg is None, job.awaits_kv)
            self._waiting.append(job)
            self.schedule()

        self._events.after(self._hardware.delivery_seconds, arrive)

    def receive(self, job: Job, has_first_token: bool) -> None:
        """Takes a decode leg's KV. Without prefill's token, it computes the prompt's last one again."""
        job.awaits_kv, job.output_tokens = False, int(has_first_token)
        job.scheduled_tokens = job.finished_tokens = job.prompt_tokens - (not has_first_token)
        self._remember(job)
        if job.output_tokens == job.traced.answer_tokens:
            self._meter.request_ended(job.id)
            self.free(job)
        else:
            self._running.append(job)
            self.schedule()

    def free(self, job: Job) -> None:
        self._used -= self._held.pop(job)
        self.schedule()

    def schedule(self) -> None:
        """As with async scheduling, a second step is made up while the first runs."""
        while self._steps_under_way < 2 and (step := self._next_step()):
            now, hardware = self._events.now, self._hardware
            self._meter.step_scheduled({job.id: tokens for job, tokens in step.items()}, now)
            seconds = hardware.step_seconds + hardware.seconds_per_token * sum(step.values())
            self._idle_at, self._steps_under_way = max(now, self._idle_at) + seconds, self._steps_under_way + 1
            self._events.after(self._idle_at - now, lambda step=step: self._end_step(step))  # type: ignore[misc]

    def _next_step(self) -> dict[Job, int]:
        step, budget = dict[Job, int](), self._hardware.chunk_tokens
        self._preempt_if_full()

        def take(job: Job) -> None:
            nonlocal budget
            known = job.prompt_tokens + job.output_tokens
            if tokens := min(budget, max(1, known - job.scheduled_tokens), job.last_token - job.scheduled_tokens):
                step[job], job.scheduled_tokens, budget = tokens, job.scheduled_tokens + tokens, budget - tokens
                self._hold(job, max(self._held[job], job.scheduled_tokens))

        for job in self._running:
            take(job)
        for job in list(self._waiting):
            needed = job.prompt_tokens + job.output_tokens
            if (
                not budget
                or self._used + needed > self._hardware.cache_tokens
                or len(self._running) >= self._hardware.max_requests
            ):
                break
            if not self._is_held_back(job):
                self._admit(job, needed)
                if not job.awaits_kv:
                    take(job)
        return step

    def _is_held_back(self, job: Job) -> bool:
        """Prefill starts a prompt for which decode has no room only within its spare room."""
        if job.decode_leg is None or job.decode_leg.has_room:
            return False
        early = sum(room for each, room in self._held.items() if each.decode_leg and not each.decode_leg.has_room)
        if early + job.prompt_tokens <= self._hardware.cache_tokens - MOST_TOKENS:
            return False
        job.decode_leg.on_room = self.schedule
        return True

    def _admit(self, job: Job, room: int) -> None:
        self._waiting.remove(job)
        self._hold(job, room)
        self._meter.room_given(job.id, job.awaits_kv)
        job.has_room = True
        if job.on_room:
            self._events.after(0, job.on_room)
            job.on_room = None
        if not job.awaits_kv:
            job.scheduled_tokens = job.finished_tokens = self.cached_tokens(job.traced)
            self._running.append(job)

    def _hold(self, job: Job, room: int) -> None:
        self._used += room - self._held.get(job, 0)
        self._held[job] = room

    def _preempt_if_full(self) -> None:
        while self._running and self._used + len(self._running) > self._hardware.cache_tokens + len(self._held):
            job = self._running.pop()
            self._used -= self._held.pop(job)
            job.scheduled_tokens = job.finished_tokens = 0
            self._waiting.insert(0, job)

    def _end_step(self, step: dict[Job, int]) -> None:
        ended = []
        for job, tokens in step.items():
            job.finished_tokens = min(job.finished_tokens + tokens, job.scheduled_tokens)
            if job.finished_tokens == job.prompt_tokens + job.output_tokens <= job.last_token:
                job.output_tokens += 1
                if job.output_tokens == 1:
                    self._remember(job)
                job.on_token(job)
                ended += [job] * (job.finished_tokens == job.last_token)
        for job in ended:
            self._running.remove(job)
            self._meter.request_ended(job.id)
            if job.decode_leg is None:  # a prefill leg keeps its room until its push has landed
                self._used -= self._held.pop(job)
        self._steps_under_way -= 1
        self._meter.step_ended(self._events.now)
        self.schedule()

    def _remember(self, job: Job) -> None:
        for block in reversed(job.traced.blocks):
            self._cached[block] = None
            self._cached.move_to_end(block)
        while len(self._cached) * BLOCK_TOKENS > self._hardware.cache_tokens:
            self._cached.popitem(last=False)
