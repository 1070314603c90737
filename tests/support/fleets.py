"""A real scheduler over made-up endpoints, with no I/O."""

import random

from kvpush_common.plan import plan_of
from kvpush_connector.contract import Connector, Identity, Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings


def endpoint(name, role, key=""):
    identity = Identity(f"{name}.1", role, Connector.KV_PUSH, "", 1, 1, key, answer_flags="same")
    return Endpoint(f"http://{name}", role, Connector.KV_PUSH, identity)


class MadeUpFleet:
    def __init__(self, endpoints, pairs=None, **settings):
        self.endpoints = {each.name: each for each in endpoints}
        self.snapshot = Snapshot(endpoints, pairs and plan_of(pairs, seconds_per_token=1e-4), settled=True, now=0)
        settings = {"probes_per_minute": 0, "min_remote_prefill_tokens": 0} | settings
        self.scheduler = Scheduler(Settings(**settings), random.Random(1))
        self.placer = self.scheduler.placer

    def submit(self, facts, wake=lambda: None):
        return self.scheduler.submit(facts, self.snapshot, 0, wake)

    def place(self, facts):
        """Takes a request's facts, or just its number of tokens."""
        request = self.submit(facts if isinstance(facts, RequestFacts) else RequestFacts(facts)).request
        return self.placer.place(request, self.snapshot, now=0)


def fleet_of(prefills, decodes, pairs=None, **settings):
    """Its endpoints are named p0, p1, … and d0, d1, …."""
    counts = zip(Role, (prefills, decodes), strict=True)
    endpoints = [endpoint(f"{role[0]}{number}", role) for role, count in counts for number in range(count)]
    return MadeUpFleet(endpoints, pairs, **settings)
