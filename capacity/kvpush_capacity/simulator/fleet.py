"""Simulated routers, or a balancer, in front of simulated engines that may come and go."""

import itertools
import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.hardware import Hardware
from kvpush_capacity.simulator.client import Client
from kvpush_capacity.simulator.engine import Engine
from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.jobs import Job
from kvpush_capacity.simulator.router import Router
from kvpush_capacity.simulator.unsplit import LoadBalancer
from kvpush_capacity.traces.requests import Trace, TracedRequest, Turns, by_session
from kvpush_connector.contract import Role
from kvpush_router.settings import Roles

WARM_UP_SECONDS = 2
PROBES = (TracedRequest(0, 8, 1), TracedRequest(0, 512, 1))


@dataclass(frozen=True)
class System:
    """Engines of both roles behind kvpush's routers."""

    prefills: int
    decodes: int
    objectives: Objectives | None = None
    routers: int = 2
    has_tenants: bool = False  # of equal weights
    roles: Roles = Roles.FLEXIBLE
    least_poll_seconds: float = 0  # spaces the load reports out, which makes a simulation of slow requests quicker

    def __str__(self) -> str:
        settings = " fixed" * (self.roles is Roles.FIXED) + " with objectives" * bool(self.objectives)
        return f"{self.prefills}P{self.decodes}D{settings}"


@dataclass(frozen=True)
class Unsplit:
    """Engines that each serve whole requests, behind one vllm-router."""

    engines: int
    policy: Policy

    def __str__(self) -> str:
        return f"unsplit, {self.policy}"


@dataclass(frozen=True)
class Result:
    served: list[Served]  # what each request's client saw, in the trace's order
    computed_tokens: int  # of prompts, on all engines


class Fleet:
    def __init__(
        self, system: System | Unsplit, hardware: Hardware, seed: int = 1, for_prefill: Hardware | None = None
    ) -> None:
        self.events, self._chance = Events(), random.Random(seed)
        self._hardware = {Role.PREFILL: for_prefill or hardware, Role.DECODE: hardware}
        self.engines, self._numbers = {role: list[Engine]() for role in Role}, itertools.count()
        self.routers: list[Router] = []
        self._fronts: list[Router | LoadBalancer]
        if isinstance(system, Unsplit):
            self._fronts, roles = [LoadBalancer(system.policy, self.events, seed)], [Role.DECODE] * system.engines
        else:
            seeds = [self._chance.getrandbits(32) for _ in range(system.routers)]
            self.routers = [
                Router(
                    system.objectives, system.has_tenants, system.roles, self.events, each, system.least_poll_seconds
                )
                for each in seeds
            ]
            self._fronts, roles = [*self.routers], [Role.PREFILL] * system.prefills + [Role.DECODE] * system.decodes
        for role in roles:
            self._start(role)
        self._tell_routers()

    def add(self, role: Role) -> None:
        self._start(role)
        self._tell_routers()

    def _start(self, role: Role) -> None:
        name = f"{role}-{len(self.engines[role])}.{next(self._numbers)}"
        engine = Engine(name, role, self._hardware[role], self.events, self._chance.getrandbits(32))
        # As the routers' probes do, from which engines first learn their pace.
        for n, probe in enumerate(PROBES if role is Role.PREFILL else PROBES[:1]):
            self.events.after(n / 2, partial(engine.submit, Job(probe, lambda _: None)))
        self.events.after(1, partial(engine.push, PROBES[-1].prompt_tokens * (role is Role.PREFILL)))
        self.engines[role].append(engine)

    def drain(self, role: Role) -> Engine:
        engine = self.engines[role].pop()
        self._tell_routers()
        return engine

    def replay(
        self, trace: Iterable[TracedRequest], on_end: Callable[[int, Served], None], seconds: float = math.inf
    ) -> None:
        """Sends each request to a router drawn at random, and runs until all have ended, or for that long.

        Those that are then open end with what their clients have seen, and the fleet cannot be used again.
        """
        coming, unfinished, open_requests = by_session(trace), 0, dict[int, Client]()
        began, most_tokens = max(self.events.now, WARM_UP_SECONDS), self._hardware[Role.DECODE].most_tokens

        def await_next_session() -> None:
            nonlocal unfinished
            if turns := next(coming, None):
                unfinished += 1
                self.events.after(began + turns[0][1].at - self.events.now, partial(begin, turns))

        def begin(turns: Turns) -> None:
            await_next_session()
            send(turns)

        def send(turns: Turns) -> None:
            number, traced = turns[0]
            if min(traced.prompt_tokens, traced.answer_tokens) and traced.tokens <= most_tokens:
                client = self._chance.choice(self._fronts).serve(traced, number, partial(end, turns))
                if turns and turns[0][0] == number:  # or it was refused at once
                    open_requests[number] = client
            else:
                end(turns, Served())  # vLLM refuses it

        def end(turns: Turns, served: Served) -> None:
            nonlocal unfinished
            open_requests.pop(number := turns.pop(0)[0], None)
            on_end(number, served)
            if turns:
                following = turns[0][1]
                self.events.at(
                    max(began + following.at, self.events.now + (following.pause or 0)), partial(send, turns)
                )
            else:
                unfinished -= 1

        await_next_session()
        self.events.run_until(lambda: not unfinished or self.events.now > began + seconds)
        for number, client in open_requests.items():
            on_end(number, client.so_far())

    def _tell_routers(self) -> None:
        for front in self._fronts:
            front.set_engines([engine for role in Role for engine in self.engines[role]])


def simulate(system: System | Unsplit, trace: Trace, hardware: Hardware, seed: int = 1) -> Result:
    served, fleet = [Served()] * len(trace), Fleet(system, hardware, seed)
    fleet.replay(trace, served.__setitem__)
    return Result(served, sum(engine.computed_tokens for engines in fleet.engines.values() for engine in engines))
