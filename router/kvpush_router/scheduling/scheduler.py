"""One router's scheduler: what all its requests share, and the way in for each."""

import random
from collections.abc import Callable

from kvpush_connector.cache_report import CacheReport, Heir
from kvpush_connector.load_report import LoadReport
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.demand import DemandMeter, MeteredDemand
from kvpush_router.scheduling.fair_share import FairShare
from kvpush_router.scheduling.handle import RequestHandle
from kvpush_router.scheduling.heirs import heirs_of
from kvpush_router.scheduling.placer import Placer
from kvpush_router.scheduling.queue import Queue
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.settings import MAX_QUEUED_BYTES, Settings


class Scheduler:
    def __init__(self, settings: Settings, chance: random.Random | None = None) -> None:
        self.fair_share, self.demand = FairShare(settings.tenant_weights), DemandMeter()
        # One tenant's waiting bodies must leave room for another's to be read, or they could never be shed for it.
        most_bytes = settings.body_memory_mib * 2**19 if settings.has_tenants else MAX_QUEUED_BYTES
        self.queue = Queue(settings.max_queued_requests, min(most_bytes, MAX_QUEUED_BYTES), self.fair_share)
        self.placer = Placer(settings, chance or random.Random(), self.queue.wake_first)
        self._settings, self.probing = settings, settings.has_probes

    def submit(
        self, facts: RequestFacts, snapshot: Snapshot, now: float, wake: Callable[[], None], size: int = 0
    ) -> RequestHandle:
        """`wake` is called when a handle that waits should ask again. `size` is that of the request's body."""
        request = self.placer.begin(facts, now)
        if facts.tenant:
            request.is_owed = self.fair_share.is_owed(facts.tenant) and not self.queue.has(facts.tenant)
        demand, most_seconds = MeteredDemand(self.demand, request, snapshot), self._settings.queue_seconds
        return RequestHandle(request, size, wake, self.placer, self.queue, self.fair_share, demand, most_seconds)

    def learn_load(self, endpoint: Endpoint, report: LoadReport, asked_at: float, now: float) -> None:
        self.placer.estimates.learn(endpoint, report, asked_at, now)
        self.queue.wake_first()

    def learn_cache(self, endpoint: Endpoint, report: CacheReport, asked_at: float) -> None:
        self.placer.caches.learn(endpoint, report, asked_at)

    def heirs_of(self, leaving: Endpoint, snapshot: Snapshot) -> tuple[Heir, ...]:
        return heirs_of(leaving, snapshot, self.placer.estimates, self._settings)
