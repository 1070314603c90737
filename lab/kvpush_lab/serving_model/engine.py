"""A model of one paced vLLM: chunked prefill, async scheduling, a prefix cache, preemption, and both legs of a push."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from kvpush_connector.contract import Connector, Identity, Layout, Role
from kvpush_connector.engine.load_meter import LoadMeter
from kvpush_connector.load_report import LoadReport
from kvpush_lab.serving_model.events import Events
from kvpush_lab.serving_model.jobs import Batch, Job
from kvpush_lab.traces import BLOCK_TOKENS, MOST_TOKENS, TracedRequest

CACHE_BLOCK_TOKENS = 64


@dataclass(frozen=True)
class Hardware:
    step_seconds: float = 0.030
    seconds_per_token: float = 0.00015
    chunk_tokens: int = 512
    cache_tokens: int = 32_768
    max_requests: int = 128
    delivery_seconds: float = 0.025  # from the router's choice until the core has the request
    landing_seconds: float = 0.010  # from prefill's last step until decode has the KV


class Engine:
    def __init__(self, engine_id: str, role: Role, hardware: Hardware, events: Events) -> None:
        layout = Layout(CACHE_BLOCK_TOKENS, hardware.chunk_tokens, MOST_TOKENS, "bfloat16")
        sizes = hardware.cache_tokens, hardware.max_requests
        self.identity = Identity(
            engine_id, role, Connector.KV_PUSH, "", 1, 1, "", *sizes, layout=layout, can_stand_in=role is Role.DECODE
        )
        self.jobs = 0  # that have been submitted, and have not yet given their room back
        self._hardware, self._events, self._meter = hardware, events, LoadMeter()
        self._waiting, self._computing, self._batch = list[Job](), list[Job](), Batch()
        self._held: dict[Job, int] = {}  # the room that each got. `_used` also has what the batch has grown by
        self._cached: OrderedDict[int, None] = OrderedDict()  # blocks, the least lately used first
        self._steps_under_way, self._idle_at = deque[dict[Job, int]](), 0.0
        self._unread: list[Callable[[], None]] = []
        self._preempted_at: dict[Job, int] = {}  # the step
        self._used = CACHE_BLOCK_TOKENS  # vLLM keeps one block empty

    def report(self) -> LoadReport:
        return self._meter.report(self._used, self._events.now)

    def cached_tokens(self, traced: TracedRequest) -> int:
        blocks = sum(1 for _ in itertools.takewhile(self._cached.__contains__, traced.blocks))
        return min(blocks * BLOCK_TOKENS, traced.prompt_tokens - 1)

    def submit(self, job: Job) -> None:
        def arrive() -> None:
            self._meter.request_arrived(job, job.decode_leg is None, job.awaits_kv)
            self._waiting.append(job)
            if job.goes_first:
                self._waiting.sort(key=lambda each: not each.goes_first)
            self.schedule()

        self.jobs += 1
        self._events.after(self._hardware.delivery_seconds, arrive)

    def between_steps(self, action: Callable[[], None]) -> None:
        """The core reads its messages only then."""
        if self._steps_under_way:
            self._unread.append(action)
        else:
            action()
            self.schedule()

    def receive(self, job: Job, has_first_token: bool) -> None:
        """Takes a decode leg's KV. Without prefill's token, it computes the prompt's last one again."""
        job.awaits_kv, job.own_outputs = False, int(has_first_token)
        job.scheduled_tokens = job.finished_tokens = job.prompt_tokens - (not has_first_token)
        self._remember(job)
        if not has_first_token:
            self._computing.insert(0, job)
        elif job.wanted_outputs > 1:
            self._batch.add(job, job.wanted_outputs - 1)
        else:
            self._end(job)

    def free(self, job: Job) -> None:
        """A prefill leg keeps its room until its push has landed."""
        self._used, self.jobs = self._used - self._held.pop(job), self.jobs - 1
        self.schedule()

    def schedule(self) -> None:
        """As with async scheduling, a second step is made up while the first runs."""
        while len(self._steps_under_way) < 2:
            self._preempt_if_full()
            prompts = self._next_prompts() if self._computing or self._waiting else {}
            if not (step := self._batch.tokens | {job.id: tokens for job, tokens in prompts.items()}):
                return
            now, hardware = self._events.now, self._hardware
            self._meter.step_scheduled(step, now)
            self._used += len(self._batch.tokens)
            self._batch.schedule_step()
            for job in prompts:
                if job.scheduled_tokens == job.prompt_tokens + job.own_outputs:
                    self._computing.remove(job)
                    if steps := job.wanted_outputs - job.own_outputs - 1:
                        self._batch.add(job, steps)
            seconds = hardware.step_seconds + hardware.seconds_per_token * sum(step.values())
            self._idle_at = max(now, self._idle_at) + seconds
            self._steps_under_way.append(prompts)
            self._events.after(self._idle_at - now, self._end_step)

    def _next_prompts(self) -> dict[Job, int]:
        step, hardware = dict[Job, int](), self._hardware
        budget = hardware.chunk_tokens - len(self._batch.tokens)

        def take(job: Job) -> None:
            nonlocal budget
            if tokens := min(budget, job.prompt_tokens + job.own_outputs - job.scheduled_tokens):
                step[job], job.scheduled_tokens, budget = tokens, job.scheduled_tokens + tokens, budget - tokens

        for job in self._computing:
            take(job)
        for job in list(self._waiting):
            needed = job.prompt_tokens + job.own_outputs + CACHE_BLOCK_TOKENS // 2  # a last block is half empty
            is_full = len(self._computing) + len(self._batch.jobs) >= hardware.max_requests
            if not budget or is_full or self._used + needed > hardware.cache_tokens:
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
        self._used, self._held[job], job.has_room = self._used + room, room, True
        self._meter.room_given(job.id, job.awaits_kv)
        if job.on_room:
            self._events.after(0, job.on_room)
            job.on_room = None
        if not job.awaits_kv:
            job.scheduled_tokens = job.finished_tokens = self._still_cached(job)
            self._computing.append(job)

    def _still_cached(self, job: Job) -> int:
        """A preempted stream finds its own blocks again, less those that the others have grown into."""
        if (step := self._preempted_at.pop(job, None)) is None:
            return self.cached_tokens(job.traced)
        taken = (self._batch.scheduled_steps - step) * len(self._batch.tokens) + CACHE_BLOCK_TOKENS // 2
        return max(0, job.prompt_tokens + job.own_outputs - taken)

    def _preempt_if_full(self) -> None:
        """The newest stream starts again. Here that is one whose prompt is not in a step under way."""
        while self._used + len(self._batch.tokens) > self._hardware.cache_tokens:
            settled = (each for each in reversed(self._batch.jobs) if each.first_step <= self._batch.ended_steps)
            if (job := next(settled, None)) is None:
                return
            self._used -= self._held.pop(job) + self._batch.remove(job)
            self._waiting.insert(0, job)
            self._preempted_at[job] = self._batch.scheduled_steps

    def _end_step(self) -> None:
        for job in self._batch.end_step():
            self._used -= self._batch.remove(job)
            job.on_token(job)
            self._end(job)
        for job, tokens in self._steps_under_way.popleft().items():
            job.finished_tokens += tokens
            if job.finished_tokens == job.prompt_tokens + job.own_outputs:
                job.own_outputs += 1
                self._remember(job)
                job.on_token(job)
                if job.own_outputs == job.wanted_outputs:
                    self._end(job)
        while self._unread:
            self._unread.pop(0)()
        self._meter.step_ended(self._events.now)
        self.schedule()

    def _end(self, job: Job) -> None:
        self._meter.request_ended(job.id)
        if job.decode_leg is None:
            self._used, self.jobs = self._used - self._held.pop(job), self.jobs - 1

    def _remember(self, job: Job) -> None:
        for block in reversed(job.traced.blocks):
            self._cached[block] = None
            self._cached.move_to_end(block)
        while len(self._cached) * BLOCK_TOKENS > self._hardware.cache_tokens:
            self._cached.popitem(last=False)
