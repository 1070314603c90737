"""Simulated routers in front of simulated engines, which may come and go."""

import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from kvpush_connector.contract import Role
from kvpush_lab.goodput import Objectives, Served
from kvpush_lab.serving_model.engine import Engine, Hardware
from kvpush_lab.serving_model.events import Events
from kvpush_lab.serving_model.jobs import Job
from kvpush_lab.serving_model.router import Router
from kvpush_lab.traces import Trace, TracedRequest

WARM_UP_SECONDS = 2
SEEDS = range(1, 6)
PROBES = (TracedRequest(0, 8, 1), TracedRequest(0, 512, 1))


@dataclass(frozen=True)
class System:
    """With no prefill engines, it is unsplit behind a least-requests balancer."""

    prefills: int
    decodes: int
    objectives: Objectives | None = None
    routers: int = 2
    has_tenants: bool = False  # of equal weights


class Fleet:
    def __init__(self, system: System, hardware: Hardware | None = None, seed: int = 1) -> None:
        self.events, self._chance, self._hardware = Events(), random.Random(seed), hardware or Hardware()
        seeds = [self._chance.getrandbits(32) for _ in range(system.routers)]
        self.routers = [
            Router(system.objectives, system.has_tenants, self._hardware, self.events, each) for each in seeds
        ]
        self.engines, self._numbers = {role: list[Engine]() for role in Role}, itertools.count()
        for role in [Role.PREFILL] * system.prefills + [Role.DECODE] * system.decodes:
            self._start(role)
        self._tell_routers()

    def add(self, role: Role) -> None:
        self._start(role)
        self._tell_routers()

    def _start(self, role: Role) -> None:
        engine = Engine(f"{role}-{len(self.engines[role])}.{next(self._numbers)}", role, self._hardware, self.events)
        # As the routers' probes do, from which engines first learn their pace.
        for n, probe in enumerate(PROBES if role is Role.PREFILL else PROBES[:1]):
            self.events.after(n / 2, partial(engine.submit, Job(probe, lambda _: None)))
        self.engines[role].append(engine)

    def drain(self, role: Role) -> Engine:
        engine = self.engines[role].pop()
        self._tell_routers()
        return engine

    def replay(self, trace: Iterable[TracedRequest], on_end: Callable[[int, Served], None]) -> None:
        """Sends each request to a router drawn at random, and runs until all have ended."""
        coming, unfinished = enumerate(trace), 0

        def send_next() -> None:
            nonlocal unfinished
            if following := next(coming, None):
                unfinished += 1
                self.events.after(WARM_UP_SECONDS + following[1].at - self.events.now, partial(arrive, *following))

        def arrive(number: int, traced: TracedRequest) -> None:
            send_next()
            self._chance.choice(self.routers).serve(traced, partial(end, number))

        def end(number: int, served: Served) -> None:
            nonlocal unfinished
            unfinished -= 1
            on_end(number, served)

        send_next()
        self.events.run_until(lambda: not unfinished)

    def _tell_routers(self) -> None:
        for router in self.routers:
            router.set_engines([engine for role in Role for engine in self.engines[role]])


def expected_share(system: System, trace: Trace, objectives: Objectives) -> float:
    """The mean share of requests that meet the objectives. Near its limit, a fleet's result varies much by chance."""
    return round(fmean(objectives.are_met(each) for seed in SEEDS for each in simulate(system, trace, seed=seed)), 3)


def simulate(system: System, trace: Trace, hardware: Hardware | None = None, seed: int = 1) -> list[Served]:
    """Returns what each request's client saw, in the trace's order."""
    served = [Served()] * len(trace)
    Fleet(system, hardware, seed).replay(trace, served.__setitem__)
    return served
