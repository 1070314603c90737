"""A model of one vLLM: chunked prefill, async scheduling, a prefix cache, preemption, and both legs of a push."""

import random
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from kvpush_capacity.hardware import BLOCK_TOKENS, Hardware
from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.jobs import Batch, Job
from kvpush_capacity.simulator.move import Move
from kvpush_capacity.simulator.prefix_cache import Blocks, PrefixCache
from kvpush_capacity.step_cost import attention_pairs
from kvpush_connector.cache_report import CacheReport
from kvpush_connector.contract import Connector, Identity, Layout, Role
from kvpush_connector.engine.cache_ledger import CacheLedger
from kvpush_connector.engine.load_meter import LoadMeter
from kvpush_connector.engine.receive_limit import ALL_PEERS_SHARE, ONE_PEERS_SHARE
from kvpush_connector.load_report import LoadReport


class Engine:
    def __init__(self, engine_id: str, role: Role, hardware: Hardware, events: Events, seed: int = 1) -> None:
        layout = Layout(BLOCK_TOKENS, hardware.chunk_tokens, hardware.most_tokens, "bfloat16")
        sizes = hardware.cache_tokens, hardware.max_requests
        can: dict[str, Any] = {"layout": layout, "can_stand_in": role is Role.DECODE, "moves_prefixes": True}
        self.identity = Identity(
            engine_id, role, Connector.KV_PUSH, "simulated", 1, hardware.ranks, "", *sizes, **can, answer_flags="same"
        )
        self.hardware, self.cache = hardware, PrefixCache(hardware.cache_tokens)
        self.jobs = 0  # that have been submitted, and have not yet given their room back
        self.computed_tokens = 0  # of prompts
        self._ledger = CacheLedger(hardware.cache_tokens, BLOCK_TOKENS, self.cache.has)
        self._events, self._meter, self._chance = events, LoadMeter(), random.Random(seed)
        self._waiting, self._computing, self._batch = list[Job](), list[Job](), Batch()
        self._prefill_legs: list[Job] = []  # that have room
        self._receiving = Counter[str]()  # the tokens that wait for KV, by the engine that will push it
        self._steps_under_way, self._idle_at, self._link_idle_at = deque[dict[Job, int]](), 0.0, 0.0
        self._unread: list[Callable[[], None]] = []

    def report(self) -> LoadReport:
        self.cache.evict()
        return self._meter.report(self.cache.used, self._events.now, self._ledger.live_sessions(self._events.now))

    def report_cache(self, since_version: int) -> CacheReport:
        return self._ledger.report(since_version, self._events.now)

    def give_up_copy(self, job: Job) -> None:
        if job.anchors and job.anchors.conversation is not None:
            self.cache.evict_first(self._ledger.give_up(job.anchors.conversation))

    def submit(self, job: Job, lender: "Engine | None" = None, on_arrival: Callable[[], None] | None = None) -> None:
        """`on_arrival` may still change the job, as decode does when it is asked whether it has the prompt."""

        def arrive() -> None:
            if on_arrival:
                on_arrival()
            self._meter.request_arrived(job, job.decode_leg is None, bool(job.awaits_kv_from), job.new_share)
            if job.anchors:
                blocks = Blocks(job.spans_so_far())
                self._ledger.request_arrived(job.id, job.anchors, blocks, job.prompt_tokens, self._events.now)
            if lender:
                Move(self._events, lender, self, job).start()
            self._waiting.append(job)
            if job.goes_first:
                self._waiting.sort(key=lambda each: not each.goes_first)
            self.schedule()

        self.jobs, hardware = self.jobs + 1, self.hardware
        self._events.after(hardware.delivery_seconds + hardware.delivery_seconds_per_token * job.prompt_tokens, arrive)

    def between_steps(self, action: Callable[[], None]) -> None:
        """The core reads its messages only then."""
        if self._steps_under_way:
            self._unread.append(action)
        else:
            action()
            self.schedule()

    def push(self, tokens: int) -> float:
        """Queues that much KV on its link, and returns the seconds until it has all arrived."""
        seconds = tokens * self.hardware.push_seconds_per_token
        self._link_idle_at = max(self._events.now, self._link_idle_at) + seconds
        if tokens:
            self._meter.push_ended(tokens, seconds)
        return self._link_idle_at - self._events.now

    def receive(self, job: Job, has_first_token: bool) -> None:
        """Takes a decode leg's KV. Without prefill's token, it computes the prompt's last one again."""
        self._receiving[job.awaits_kv_from] -= job.prompt_tokens - job.cached_tokens
        job.awaits_kv_from, job.own_outputs = "", int(has_first_token)
        job.scheduled_tokens = job.finished_tokens = job.prompt_tokens - (not has_first_token)
        self.cache.fill(job.spans)
        if not has_first_token:
            self._computing.insert(0, job)
        elif job.wanted_outputs > 1:
            self._batch.add(job, job.wanted_outputs - 1)
        else:
            self._end(job)

    def free(self, leg: Job) -> None:
        """A prefill leg keeps its room until its push has landed."""
        self._prefill_legs.remove(leg)
        self.cache.release(leg.spans)
        self.jobs -= 1
        self.schedule()

    def schedule(self) -> None:
        """As with async scheduling, a second step is made up while the first runs."""
        batch = self._batch
        while len(self._steps_under_way) < 2:
            self._preempt_if_full()
            prompts = self._next_prompts() if self._computing or self._waiting else {}
            if not (step := batch.tokens | {job.id: n for job, n in prompts.items()} if prompts else batch.tokens):
                return
            now = self._events.now
            self._meter.step_scheduled(step, now)
            self._idle_at = max(now, self._idle_at) + self._seconds_for(prompts)
            self.cache.grow(len(batch.tokens))
            batch.schedule_step()
            for job in prompts:
                if job.scheduled_tokens == job.prompt_tokens + job.own_outputs:
                    self._computing.remove(job)
                    if steps := job.wanted_outputs - job.own_outputs - 1:
                        batch.add(job, steps)
            self._steps_under_way.append(prompts)
            self._events.after(self._idle_at - now, self._end_step)

    def _seconds_for(self, prompts: dict[Job, int]) -> float:
        tokens, context = len(self._batch.tokens), self._batch.context_tokens
        pairs = float(context)
        for job, chunk in prompts.items():
            tokens, context = tokens + chunk, context + job.scheduled_tokens
            pairs += attention_pairs(job.scheduled_tokens - chunk, chunk)
        return self.hardware.step.seconds(tokens, context, pairs, self._chance)

    def _next_prompts(self) -> dict[Job, int]:
        step, budget = dict[Job, int](), self.hardware.chunk_tokens - len(self._batch.tokens)

        def take(job: Job) -> None:
            nonlocal budget
            if tokens := min(budget, job.prompt_tokens + job.own_outputs - job.scheduled_tokens):
                step[job], job.scheduled_tokens, budget = tokens, job.scheduled_tokens + tokens, budget - tokens
                self.computed_tokens += tokens

        for job in self._computing:
            take(job)
        at_limit = set[str]()  # the engines whose pushes have no more room here
        for job in list(self._waiting):
            if not budget or len(self._computing) + len(self._batch.jobs) >= self.hardware.max_requests:
                break
            if job.is_moving or job.awaits_kv_from in at_limit or self._is_held_back(job):
                continue
            job.spans = job.spans or job.spans_so_far()
            if not self.cache.has_room(job.spans):
                break
            job.cached_tokens = min(self.cache.hit(job.spans), job.prompt_tokens + job.own_outputs - 1)
            if job.awaits_kv_from and self._is_over_receive_limit(job):
                at_limit.add(job.awaits_kv_from)
                continue
            self._admit(job)
            if not job.awaits_kv_from:
                take(job)
        return step

    def _is_held_back(self, job: Job) -> bool:
        """Prefill starts a prompt for which decode has no room only within its spare room."""
        if job.decode_leg is None or job.decode_leg.has_room:
            return False
        early = sum(leg.prompt_tokens for leg in self._prefill_legs if leg.decode_leg and not leg.decode_leg.has_room)
        if early + job.prompt_tokens <= self.hardware.cache_tokens - self.hardware.most_tokens:
            return False
        if self.schedule not in job.decode_leg.on_room:
            job.decode_leg.on_room.append(self.schedule)
        return True

    def _is_over_receive_limit(self, job: Job) -> bool:
        """The connector lets only so much of the cache wait for KV, but gives each peer one prompt."""
        from_peer, capacity = self._receiving[job.awaits_kv_from], self.cache.capacity
        room = min(ONE_PEERS_SHARE * capacity - from_peer, ALL_PEERS_SHARE * capacity - self._receiving.total())
        return from_peer > 0 and job.prompt_tokens - job.cached_tokens > room

    def _admit(self, job: Job) -> None:
        self._waiting.remove(job)
        self.cache.pin(job.spans)
        job.has_room = True
        self._meter.room_given(job.id, bool(job.awaits_kv_from))
        while job.on_room:
            self._events.after(0, job.on_room.pop(0))
        if job.decode_leg:
            self._prefill_legs.append(job)
        if job.awaits_kv_from:
            self._receiving[job.awaits_kv_from] += job.prompt_tokens - job.cached_tokens
        else:
            # vLLM admits no later prompt until this one's last chunk is in a step, and by then its blocks are cached.
            self.cache.fill(job.spans)
            job.scheduled_tokens = job.finished_tokens = job.cached_tokens
            self._computing.append(job)

    def _preempt_if_full(self) -> None:
        """The newest stream starts again. Here that is one whose prompt is not in a step under way."""
        while self.cache.used + len(self._batch.tokens) > self.cache.capacity:
            settled = (each for each in reversed(self._batch.jobs) if each.first_step <= self._batch.ended_steps)
            if (job := next(settled, None)) is None:
                return
            self.cache.release(job.spans, self._batch.remove(job))
            job.spans = ()
            self._waiting.insert(0, job)

    def _end_step(self) -> None:
        for job in self._batch.end_step():
            grown = self._batch.remove(job)
            job.on_token(job)
            self._end(job, grown)
        for job, tokens in self._steps_under_way.popleft().items():
            job.finished_tokens += tokens
            if job.finished_tokens == job.prompt_tokens + job.own_outputs:
                job.own_outputs += 1
                job.on_token(job)
                if job.own_outputs == job.wanted_outputs:
                    self._end(job)
            elif job.on_chunk:
                job.on_chunk(job)
        while self._unread:
            self._unread.pop(0)()
        self._meter.step_ended(self._events.now)
        self.schedule()

    def _end(self, job: Job, grown: int = 0) -> None:
        self._meter.request_ended(job.id)
        self._ledger.request_ended(job.id, self._events.now)
        if job.decode_leg is None:
            self.cache.release(job.spans, grown)
            self.jobs -= 1
