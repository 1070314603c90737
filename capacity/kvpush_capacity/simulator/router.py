"""A simulated router around the real scheduler."""

import random
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from pathlib import Path

import msgspec

from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.simulator.client import Client
from kvpush_capacity.simulator.engine import Engine
from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.handoff import Handoff
from kvpush_capacity.simulator.jobs import Job
from kvpush_capacity.simulator.waiting import submit
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_capacity.traces.text import messages_for
from kvpush_connector.contract import Connector
from kvpush_router.codecs.chat import ChatCodec
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.parsing import parse_body
from kvpush_router.errors import Refusal
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.member import load_poll_seconds
from kvpush_router.fleet.snapshot import SnapshotCache
from kvpush_router.scheduling.handle import RequestHandle
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import HandedOff
from kvpush_router.scheduling.placement import Placement, Reason, Unsplit, served_as
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Roles, Settings

REMEMBERED_FACTS = 2**16  # so that a trace is read once, however many systems serve it


class Router:
    def __init__(
        self,
        aims: Objectives | None,
        has_tenants: bool,
        roles: Roles,
        events: Events,
        seed: int,
        least_poll_seconds: float,
    ) -> None:
        ttft, tpot = (aims.ttft_seconds, aims.tpot_seconds) if aims else (None, None)
        keys = Path() if has_tenants else None  # which only the real router reads
        self._settings = Settings(
            roles=roles, probes_per_minute=0, ttft_seconds=ttft, tpot_seconds=tpot, tenant_keys_folder=keys
        )
        self._chance, self._events = random.Random(seed), events
        self._least_poll_seconds = least_poll_seconds
        self.scheduler, self._snapshots = Scheduler(self._settings, self._chance), SnapshotCache()
        self._engines: dict[Endpoint, Engine] = {}

    def set_engines(self, engines: Collection[Engine]) -> None:
        """Those that are left out get no new requests, and finish the ones that they have."""
        known = {engine: endpoint for endpoint, engine in self._engines.items()}
        self._engines = {known.get(engine) or _endpoint(engine): engine for engine in engines}
        self._snapshots.set_endpoints(list(self._engines))
        self.scheduler.placer.caches.keep_only(self._engines)
        for endpoint, engine in self._engines.items():
            if engine not in known:
                self._events.after(
                    self._chance.random() * load_poll_seconds(len(engines)), partial(self._poll, endpoint)
                )

    def _poll(self, endpoint: Endpoint, cache_version: int = 0) -> None:
        if engine := self._engines.get(endpoint):
            self.scheduler.learn_load(endpoint, engine.report(), self._events.now, self._events.now)
            self.scheduler.learn_cache(endpoint, cache := engine.report_cache(cache_version), self._events.now)
            pause = max(self._least_poll_seconds, load_poll_seconds(len(self._engines))) * self._chance.uniform(
                0.9, 1.1
            )
            self._events.after(pause, partial(self._poll, endpoint, cache.version))

    def serve(self, traced: TracedRequest, number: int, on_end: Callable[[Served], None]) -> Client:
        events, reservations = self._events, list[Reservation]()

        def on_decided(handle: RequestHandle, decision: Placement | Refusal) -> None:
            if isinstance(decision, Refusal):
                end(handle, Served())
            else:
                reservations.append(handle.reserve(decision, events.now))
                client.on_end = partial(end, handle)
                self._run(traced, handle, decision, reservations[0], client)

        def end(handle: RequestHandle, served: Served) -> None:
            for reservation in reservations:
                reservation.release()
            handle.close(events.now)
            handle.learn_prompt_tokens(traced.prompt_tokens, events.now)
            handle.correct_charge(traced.prompt_tokens, traced.answer_tokens)
            on_end(served)

        facts = _facts(traced, number, traced.tenant if self._settings.has_tenants else "")
        client = Client(events, on_end)
        submit(facts, self.scheduler, self._snapshots, events, on_decided)
        return client

    def _run(
        self,
        traced: TracedRequest,
        handle: RequestHandle,
        placement: Placement,
        reservation: Reservation,
        client: Client,
    ) -> None:
        events, answering = self._events, self._engines[placement.endpoint]
        answer = Job(traced, client.on_token, goes_first=handle.request.is_owed, anchors=handle.request.anchors)
        answer.new_share, lender = placement.new_share, self._engines[placement.lender] if placement.lender else None
        client.answer = answer
        if isinstance(placement, Unsplit):
            client.how = served_as(placement.reason, None)
            answering.submit(answer, lender)
            return
        source, starts_early, local_below = placement.pair.prefill, placement.may_start_early, placement.local_below

        def on_landed() -> None:
            reservation.end_handoff()
            handle.report(placement, HandedOff(True), events.now)

        def ask_decode() -> None:
            if traced.prompt_tokens - answering.cache.hit(traced.spans) < local_below:
                client.how = served_as(Reason.CACHED_PREFIX, None)
            else:
                reservation.start_handoff(source)
                handoff.start(None, None)

        client.how, prefill = served_as(None, source), self._engines[source]
        on_ends = reservation.end_prefill, on_landed
        handoff = Handoff(events, prefill, answering, answer, starts_early, *on_ends, placement.gives_up_copy)
        answering.submit(answer, on_arrival=ask_decode if local_below else None)
        if not local_below:
            handoff.start(lender, placement.new_share)


def _endpoint(engine: Engine) -> Endpoint:
    identity = engine.identity
    return Endpoint(f"http://{identity.name}", identity.role, Connector.KV_PUSH, identity, lends=True)


@lru_cache(REMEMBERED_FACTS)
def _facts(traced: TracedRequest, number: int, tenant: str) -> RequestFacts:
    """What the real router reads from the chat that a replay would send."""
    body = msgspec.json.encode({"messages": messages_for(traced, number), "stream": True})
    return parse_body(ChatCodec(), body, Envelope({}, tenant, True, session=traced.session.encode()))[0].facts
