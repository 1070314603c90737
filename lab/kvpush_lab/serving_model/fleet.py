"""Simulated routers around the real scheduler, in front of simulated engines."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvpush_connector.contract import Connector, Identity, Layout, Role
from kvpush_lab.goodput import Objectives, Served
from kvpush_lab.serving_model.engine import Engine, Hardware, Job
from kvpush_lab.serving_model.events import Events
from kvpush_lab.traces import BLOCK_TOKENS, MOST_TOKENS, Trace, TracedRequest
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.member import load_poll_seconds
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.placement import Busy, Late, Placement, Reason, Split, Unsplit
from kvpush_router.scheduling.prefixes import CHUNK_BYTES, NO_PREFIX, Prefix
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings

BYTES_PER_TOKEN = 4
WARM_UP_SECONDS = 2
PROBES = (TracedRequest(0, 8, 1), TracedRequest(0, 512, 1))


@dataclass(frozen=True)
class System:
    """With no prefill engines, it is unsplit behind a least-requests balancer."""

    prefills: int
    decodes: int
    objectives: Objectives | None = None
    routers: int = 2


class Router:
    def __init__(
        self, system: System, engines: dict[str, Engine], hardware: Hardware, events: Events, seed: int
    ) -> None:
        aims, chance = system.objectives, random.Random(seed)
        ttft, tpot = (aims.ttft_seconds, aims.tpot_seconds) if aims else (None, None)
        self._settings = Settings(probes_per_minute=0, ttft_seconds=ttft, tpot_seconds=tpot)
        self._scheduler, self._events, self._hardware = Scheduler(self._settings, chance), events, hardware
        self._engines = {_endpoint(name, hardware): engine for name, engine in engines.items()}
        self._snapshot, self._chance = Snapshot(list(self._engines), None, settled=True, now=0), chance
        for endpoint in self._engines if aims else ():
            events.after(chance.random() * load_poll_seconds(len(engines)), partial(self._poll, endpoint))

    def _poll(self, endpoint: Endpoint) -> None:
        self._scheduler.learn_load(endpoint, self._engines[endpoint].report(), self._events.now, self._events.now)
        pause = load_poll_seconds(len(self._engines)) * self._chance.uniform(0.9, 1.1)
        self._events.after(pause, partial(self._poll, endpoint))

    def serve(self, traced: TracedRequest, on_end: Callable[[Served], None]) -> None:
        """Admits a request as `Generation` does."""
        events, queue, is_waiting = self._events, self._scheduler.queue, False
        request = self._scheduler.begin(RequestFacts(traced.prompt_tokens, _prefix(traced)), events.now)

        def wake() -> None:
            events.after(0, ask_again)

        def ask_again() -> None:
            if is_waiting and ask():
                leave()

        def ask() -> bool:
            try:
                self._run(traced, request, self._scheduler.schedule(request, self._snapshot, events.now), on_end)
            except Busy as busy:
                if is_waiting and isinstance(busy, Late):
                    queue.note_late(wake)
                return False
            return True

        def leave() -> None:
            nonlocal is_waiting
            is_waiting = False
            queue.leave(wake)

        def time_out() -> None:
            if is_waiting:
                leave()
                on_end(Served())

        if self._scheduler.must_queue(request) or not ask():
            is_waiting = True
            queue.join(wake, 0)
            events.after(self._settings.queue_seconds, time_out)

    def _run(
        self, traced: TracedRequest, request: RequestState, placement: Placement, on_end: Callable[[Served], None]
    ) -> None:
        events, answering, first_at = self._events, self._engines[placement.endpoint], 0.0
        reservation = self._scheduler.reserve(request, placement, events.now)
        if isinstance(placement, Split) and placement.local_below:
            if traced.prompt_tokens - answering.cached_tokens(traced) < placement.local_below:
                placement = Unsplit(placement.endpoint, Reason.CACHED_PREFIX)
            else:
                reservation.start_handoff(placement.pair.prefill)
        how = "split" if isinstance(placement, Split) else f"local; reason={placement.reason}"

        def on_token(job: Job) -> None:
            nonlocal first_at
            first_at = first_at or events.now
            if job.output_tokens == traced.answer_tokens:
                reservation.release()
                tpot = (events.now - first_at) / max(1, traced.answer_tokens - 1)
                on_end(Served(first_at - request.arrived_at, tpot, how))

        answer = Job(traced, on_token, awaits_kv=isinstance(placement, Split))
        answering.submit(answer)
        if not isinstance(placement, Split):
            return
        prefill, starts_early = self._engines[placement.pair.prefill], placement.may_start_early

        def push(leg: Job) -> None:
            if not answer.has_room:
                answer.on_room = partial(push, leg)
                return
            if starts_early:
                on_token(leg)
            events.after(self._hardware.landing_seconds, partial(land, leg))

        def land(leg: Job) -> None:
            answering.receive(answer, starts_early)
            prefill.free(leg)
            reservation.end_handoff()

        def on_prefilled(leg: Job) -> None:
            reservation.end_prefill()
            push(leg)

        prefill.submit(Job(traced, on_prefilled, decode_leg=answer))


def simulate(system: System, trace: Trace, hardware: Hardware | None = None, seed: int = 1) -> list[Served]:
    """Returns what each request's client saw, in the trace's order. Each goes to a router drawn at random."""
    events, chance, hardware, served = Events(), random.Random(seed), hardware or Hardware(), dict[int, Served]()
    counts = {Role.PREFILL: system.prefills, Role.DECODE: system.decodes}
    engines = {f"{role}-{n}": Engine(hardware, events) for role in Role for n in range(counts[role])}
    for name, engine in engines.items():  # as the routers' probes do, from which engines first learn their pace
        for n, probe in enumerate(PROBES if name.startswith(Role.PREFILL) else PROBES[:1]):
            events.after(n / 2, partial(engine.submit, Job(probe, lambda _: None)))
    routers = [Router(system, engines, hardware, events, chance.getrandbits(32)) for _ in range(system.routers)]
    for number, traced in enumerate(trace):
        arrive = partial(chance.choice(routers).serve, traced, partial(served.__setitem__, number))
        events.after(WARM_UP_SECONDS + traced.at, arrive)
    events.run_until(lambda: len(served) == len(trace))
    return [served[number] for number in range(len(trace))]


def _endpoint(name: str, hardware: Hardware) -> Endpoint:
    role, layout = Role(name.partition("-")[0]), Layout(64, hardware.chunk_tokens, MOST_TOKENS, "bfloat16")
    sizes = hardware.cache_tokens, hardware.max_requests
    identity = Identity(f"{name}.1", role, Connector.KV_PUSH, "", 1, 1, "", *sizes, layout=layout)
    return Endpoint(f"http://{name}", role, Connector.KV_PUSH, identity)


def _prefix(traced: TracedRequest) -> Prefix:
    """What a router would make of the prompt's text."""
    if not traced.blocks:
        return NO_PREFIX
    chunks = BLOCK_TOKENS * BYTES_PER_TOKEN // CHUNK_BYTES
    chain = [1 + block * chunks + chunk for block in traced.blocks for chunk in range(chunks)]
    return Prefix(traced.prompt_tokens * BYTES_PER_TOKEN, chain, chain[0], chain[0], 0)
