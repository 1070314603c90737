"""A simulated router around the real scheduler."""

import random
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from kvpush_connector.contract import Connector
from kvpush_lab.goodput import Objectives, Served
from kvpush_lab.serving_model.engine import Engine, Hardware
from kvpush_lab.serving_model.events import Events
from kvpush_lab.serving_model.jobs import Job
from kvpush_lab.traces import BLOCK_TOKENS, TracedRequest
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.member import load_poll_seconds
from kvpush_router.fleet.snapshot import SnapshotCache
from kvpush_router.scheduling.demand import MeteredDemand
from kvpush_router.scheduling.placement import Busy, Late, Placement, Reason, Split, Unsplit, served_as
from kvpush_router.scheduling.prefixes import CHUNK_BYTES, NO_PREFIX, Prefix
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings

BYTES_PER_TOKEN = 4


class Router:
    def __init__(
        self, aims: Objectives | None, has_tenants: bool, hardware: Hardware, events: Events, seed: int
    ) -> None:
        ttft, tpot = (aims.ttft_seconds, aims.tpot_seconds) if aims else (None, None)
        keys = Path() if has_tenants else None  # which only the real router reads
        self._settings = Settings(probes_per_minute=0, ttft_seconds=ttft, tpot_seconds=tpot, tenant_keys_folder=keys)
        self._chance, self._events, self._hardware = random.Random(seed), events, hardware
        self.scheduler, self._snapshots = Scheduler(self._settings, self._chance), SnapshotCache()
        self._engines: dict[Endpoint, Engine] = {}

    def set_engines(self, engines: Collection[Engine]) -> None:
        """Those that are left out get no new requests, and finish the ones that they have."""
        known = {engine: endpoint for endpoint, engine in self._engines.items()}
        self._engines = {known.get(engine) or _endpoint(engine): engine for engine in engines}
        self._snapshots.set_endpoints(list(self._engines))
        for endpoint, engine in self._engines.items():
            if engine not in known and self._settings.uses_load_reports:
                self._events.after(
                    self._chance.random() * load_poll_seconds(len(engines)), partial(self._poll, endpoint)
                )

    def _poll(self, endpoint: Endpoint) -> None:
        if engine := self._engines.get(endpoint):
            self.scheduler.learn_load(endpoint, engine.report(), self._events.now, self._events.now)
            pause = load_poll_seconds(len(self._engines)) * self._chance.uniform(0.9, 1.1)
            self._events.after(pause, partial(self._poll, endpoint))

    def serve(self, traced: TracedRequest, on_end: Callable[[Served], None]) -> None:
        """Admits a request as the real router does."""
        events, queue, is_waiting = self._events, self.scheduler.queue, False
        tenant = traced.tenant if self._settings.has_tenants else ""
        request = self.scheduler.begin(RequestFacts(traced.prompt_tokens, _prefix(traced), tenant=tenant), events.now)
        demand = MeteredDemand(self.scheduler.demand, request, self._snapshots.at(events.now))

        def end(served: Served) -> None:
            self.scheduler.correct_charge(request, traced.prompt_tokens, traced.answer_tokens)
            demand.end(events.now)
            on_end(served)

        def wake() -> None:
            events.after(0, ask_again)

        waiter = self.scheduler.waiter_for(request, 0, wake)

        def ask_again() -> None:
            if is_waiting and waiter.is_shed:
                time_out()
            elif is_waiting and queue.is_turn_of(tenant) and ask():
                leave()

        def ask() -> bool:
            try:
                placement = self.scheduler.schedule(request, self._snapshots.at(events.now), events.now)
            except Busy as busy:
                if is_waiting and isinstance(busy, Late):
                    queue.note_late(waiter)
                return False
            self.scheduler.charge(request, self._snapshots.at(events.now))
            demand.note_placed(placement)
            self._run(traced, request, placement, end)
            return True

        def leave() -> None:
            nonlocal is_waiting
            is_waiting = False
            queue.leave(waiter)

        def time_out() -> None:
            if is_waiting:
                leave()
                end(Served())

        if self.scheduler.must_queue(request) or not ask():
            queue.join(waiter)
            is_waiting = True
            events.after(self._settings.queue_seconds, time_out)

    def _run(
        self, traced: TracedRequest, request: RequestState, placement: Placement, on_end: Callable[[Served], None]
    ) -> None:
        events, answering, first_at = self._events, self._engines[placement.endpoint], 0.0
        reservation = self.scheduler.reserve(request, placement, events.now)
        if isinstance(placement, Split) and placement.local_below:
            if traced.prompt_tokens - answering.cached_tokens(traced) < placement.local_below:
                placement = Unsplit(placement.endpoint, Reason.CACHED_PREFIX)
            else:
                reservation.start_handoff(placement.pair.prefill)
        how = served_as(placement.reason if isinstance(placement, Unsplit) else None, placement.endpoints[0])

        def on_token(job: Job) -> None:
            nonlocal first_at
            first_at = first_at or events.now
            if job.output_tokens == traced.answer_tokens:
                reservation.release()
                tpot = (events.now - first_at) / max(1, traced.answer_tokens - 1)
                on_end(Served(first_at - request.arrived_at, tpot, how))

        answer = Job(traced, on_token, awaits_kv=isinstance(placement, Split), goes_first=request.is_owed)
        answering.submit(answer)
        if not isinstance(placement, Split):
            return
        prefill, starts_early = self._engines[placement.pair.prefill], placement.may_start_early

        def push(leg: Job) -> None:
            if not answer.has_room:
                answer.on_room = partial(push, leg)
                return
            if starts_early:
                answering.between_steps(partial(on_token, leg))
            events.after(self._hardware.landing_seconds, partial(answering.between_steps, partial(land, leg)))

        def land(leg: Job) -> None:
            answering.receive(answer, starts_early)
            events.after(0, partial(prefill.free, leg))
            reservation.end_handoff()

        def on_prefilled(leg: Job) -> None:
            reservation.end_prefill()
            push(leg)

        prefill.submit(Job(traced, on_prefilled, decode_leg=answer, goes_first=request.is_owed))


def _endpoint(engine: Engine) -> Endpoint:
    return Endpoint(f"http://{engine.identity.name}", engine.identity.role, Connector.KV_PUSH, engine.identity)


def _prefix(traced: TracedRequest) -> Prefix:
    """What a router would make of the prompt's text."""
    if not traced.blocks:
        return NO_PREFIX
    chunks = BLOCK_TOKENS * BYTES_PER_TOKEN // CHUNK_BYTES
    chain = [1 + block * chunks + chunk for block in traced.blocks for chunk in range(chunks)]
    return Prefix(traced.prompt_tokens * BYTES_PER_TOKEN, chain, chain[0], chain[0], 0)
