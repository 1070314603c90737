"""A seeded model of a fleet and its network, which drives the real estimator, planner and scheduler.

Only the engines and their pushes are made up. Each router has its own state, sees only its own requests, and learns of
pushes only from prefill's answers. It probes when `Prober` would, within the same budget. The operator sees what each
scrape would show. A request or a probe is a generator, which yields the seconds until its next step.
"""

import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import eye_array, kron, vstack

from kvpush_capacity.simulator.events import Events
from kvpush_capacity.simulator.waiting import submit
from kvpush_common.plan import PairState
from kvpush_connector.contract import Connector, Identity, PushKind, Role, Topology
from kvpush_connector.engine.push_times import PushTimes as ListedPushes
from kvpush_connector.metrics import PushRecord
from kvpush_operator import engines
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.pairing.counters import Measurements
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner
from kvpush_operator.pairing.pool import Pair as PairNames
from kvpush_router.errors import Refusal
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import ProbeSchedule, probe_sizes
from kvpush_router.fleet.prober import TICK_SECONDS
from kvpush_router.fleet.push_times import PushTimes
from kvpush_router.fleet.snapshot import SnapshotCache
from kvpush_router.scheduling.handle import RequestHandle
from kvpush_router.scheduling.load import Load, Reservation
from kvpush_router.scheduling.outcome import HandedOff
from kvpush_router.scheduling.placement import Placement, Split
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings

ENGINES_PER_NODE, NODES_PER_LEAF, LEAVES_PER_SPINE = 4, 4, 4
BYTES_PER_TOKEN, MEAN_TOKENS, ROUTERS = 128 * 1024, 2000, 2
STEP_SECONDS, PREFILL_SECONDS_PER_TOKEN = 0.025, 2e-5
NOISE, OUTLIERS = 0.3, 0.01

Process = Iterator[float]


@dataclass(frozen=True)
class Network:
    layer_costs: tuple[float, ...] = (1, 1, 1, 1)  # by how many layers a pair does not share
    bad_links: float = 0  # the share of pairs that are slow
    bad_link_cost: float = 5
    bad_node: bool = False  # three times as slow with everyone
    churn_seconds: float = math.inf  # between one pod's move and the next
    fixed_seconds: float = 0.001  # of a push that costs 1, like the next
    seconds_per_token: float = 5e-6

    def push_seconds(self, tokens: int) -> float:
        return self.fixed_seconds + self.seconds_per_token * tokens


@dataclass(frozen=True)
class Traffic:
    """Requests arrive at random, at the rate that keeps this many open. Prompts' and answers' lengths are random."""

    streams: int = 1  # on each decode engine, on average
    answer_seconds: float = 2  # on average


LIGHT = Traffic()


@dataclass
class Tally:
    """What has happened to users' requests, and to the pairs. Pushes are in true seconds, without the noise."""

    seconds: float = 0.0
    best_seconds: float = 0.0
    plans_vs_best: list[float] = field(default_factory=list)  # for each scrape, had the weights been followed exactly
    placed: list[tuple[float, PairNames]] = field(default_factory=list)
    alarms: list[tuple[float, PairNames]] = field(default_factory=list)  # the plan has stopped calling it healthy
    doubts: list[tuple[float, PairNames]] = field(default_factory=list)  # a router has stepped aside from it


class _Router:
    def __init__(self, chance: random.Random) -> None:
        self.scheduler = Scheduler(Settings(min_remote_prefill_tokens=0), chance)
        self.endpoints: dict[str, Endpoint] = {}
        self.snapshots, self.push_times = SnapshotCache(), PushTimes()
        self.probes = ProbeSchedule(Settings.probes_per_minute, 0.0)


class Simulation:
    def __init__(
        self,
        size: int,
        network: Network,
        policy: PairingPolicy = PairingPolicy.LATENCY,
        seed: int = 1,
        traffic: Traffic = LIGHT,
    ) -> None:
        self.network, self.policy, self._events = network, policy, Events()
        self.planner, self.tally = Planner(), Tally()
        self.plan_seconds: list[float] = []  # of CPU time
        self.changes: list[str] = []
        self.endpoints: dict[str, Endpoint] = {}  # as they really are. Each router has its own copies
        self._size, self._traffic, self._seed, self._chance = size, traffic, seed, random.Random(seed)
        self._routers = [_Router(self._chance) for _ in range(ROUTERS)]
        self._nodes = max(2, 2 * size // ENGINES_PER_NODE)
        self._push_numbers, self._measured = itertools.count(), Measurements()
        self._listed: defaultdict[str, ListedPushes] = defaultdict(ListedPushes)  # by prefill engine
        self._met: set[PairNames] = set()
        self._blamed: set[PairNames] = set()
        self._slowed: dict[PairNames, float] = {}
        places = self._chance.sample(range(2 * size), 2 * size)
        for role, number in itertools.product(Role, range(size)):
            self._start_pod(f"{role}-{number}", role, places.pop() // ENGINES_PER_NODE)
        for process in (self._operate(), self._arrive(), self._churn(), *map(self._tick, self._routers)):
            self._advance(process)
        # An answer's remaining time does not depend on its age, so this starts the fleet in its steady state.
        for decode in (name for name, each in self.endpoints.items() if each.role is Role.DECODE):
            for _ in range(traffic.streams):
                self._advance(self._stream(Load(self._chance.choice(self._routers).endpoints[decode], 0)))

    @property
    def now(self) -> float:
        return self._events.now

    def run(self, seconds: float) -> None:
        self._events.run_for(seconds)

    def slow_down(self, pair: PairNames, times: float) -> None:
        self._slowed[pair] = times
        self._costs_changed()

    def true_cost(self, prefill: Endpoint, decode: Endpoint) -> float:
        one, other = _topology(prefill), _topology(decode)
        cost = self.network.layer_costs[
            sum(a != b for a, b in zip(one.network_layers, other.network_layers, strict=True))
        ]
        if self.network.bad_node:
            cost *= 3 ** (one.node == "0") * 3 ** (other.node == "0")
        if self.network.bad_links:
            draw = random.Random(f"{self._seed} {prefill.name} {one.node} {decode.name} {other.node}").random()
            cost *= self.network.bad_link_cost if draw < self.network.bad_links else 1
        return cost * self._slowed.get((prefill.name, decode.name), 1)

    def _advance(self, process: Process) -> None:
        if (seconds := next(process, None)) is not None:
            self._events.after(seconds, partial(self._advance, process))

    def _start_pod(self, name: str, role: Role, node: int) -> None:
        leaf = node // NODES_PER_LEAF if self._nodes > NODES_PER_LEAF else node // 2
        topology = Topology(str(node), "a", None, ("core", f"spine-{leaf // LEAVES_PER_SPINE}", f"leaf-{leaf}"))
        identity = Identity(_engine_id(name), role, Connector.KV_PUSH, "", 1, 1, topology=topology)
        for endpoints in (self.endpoints, *(router.endpoints for router in self._routers)):
            endpoints[name] = Endpoint(f"http://{name}", role, Connector.KV_PUSH, identity, self.now)
        for router in self._routers:
            router.snapshots.set_endpoints(list(router.endpoints.values()))
        self._met = {pair for pair in self._met if name not in pair}
        self._listed.pop(name, None)
        for listed in self._listed.values():
            listed.forget(_engine_id(name))
        self._costs_changed()

    def _costs_changed(self) -> None:
        self._best: float | None = None
        self._plan_cost: float | None = None

    def _churn(self) -> Process:
        while True:
            yield self.network.churn_seconds
            old = self._chance.choice(list(self.endpoints.values()))
            self._start_pod(old.name, old.role, self._chance.randrange(self._nodes))

    def _operate(self) -> Process:
        while True:
            measured, self._measured = self._measured, Measurements()
            self._plan(measured)
            yield max(1, self._size // 64)  # as the operator's scrapes are paced

    def _plan(self, measured: Measurements) -> None:
        ready = [engines.Endpoint(each.name, each.role, "key", _topology(each)) for each in self.endpoints.values()]
        began = time.thread_time()
        update = self.planner.update(ready, measured, self.policy, Fabric(), self.now)
        self.plan_seconds.append(time.thread_time() - began)
        if update:
            for router in self._routers:
                router.snapshots.set_plan(update.plan)
            self.changes += [update.why] if update.why else []
            blamed = {pair for pair, planned in update.plan.pairs().items() if planned.state is not PairState.OK}
            self.tally.alarms += [(self.now, pair) for pair in sorted(blamed - self._blamed)]
            self._blamed, self._plan_cost = blamed, None
        if self._plan_cost is None:
            planned = (
                (self.endpoints[p], self.endpoints[d], pair.weight)
                for (p, d), pair in self.planner.plan.pairs().items()
            )
            self._plan_cost = sum(w * self.true_cost(p, d) for p, d, w in planned if w) / self._size
        self.tally.plans_vs_best.append(self._plan_cost / self._best_mean_cost())

    def _tick(self, router: _Router) -> Process:
        yield self._chance.uniform(0, TICK_SECONDS)
        while True:
            self._start_probes(router)
            yield TICK_SECONDS

    def _start_probes(self, router: _Router) -> None:
        for pair in router.probes.take(router.snapshots.at(self.now), self.now):
            self._advance(self._probe(router, pair))
        router.scheduler.queue.wake_first()

    def _probe(self, router: _Router, pair: Pair) -> Process:
        for tokens in probe_sizes(pair):
            reservation = Reservation(Split(pair), tokens, lambda: None)
            yield from self._hand_off(router, pair, tokens, reservation)
            pair.health.record_push(tokens, is_timed=True, now=self.now)
            reservation.release()
        pair.health.record_passed_probe(self.now)
        router.probes.end(pair)
        self._start_probes(router)

    def _arrive(self) -> Process:
        while True:
            yield self._chance.expovariate(self._size * self._traffic.streams / self._traffic.answer_seconds)
            router = self._chance.choice(self._routers)
            facts = RequestFacts(round(self._chance.expovariate(1 / MEAN_TOKENS)) + 1)
            submit(facts, router.scheduler, router.snapshots, self._events, partial(self._on_decided, router))

    def _on_decided(self, router: _Router, handle: RequestHandle, decision: Placement | Refusal) -> None:
        if isinstance(decision, Refusal):
            raise decision  # these fleets always have room, so the figures would hide a fault
        self._advance(self._serve(router, handle, decision))

    def _serve(self, router: _Router, handle: RequestHandle, placement: Placement) -> Process:
        tokens, reservation = handle.request.facts.tokens, handle.reserve(placement, self.now)
        if isinstance(placement, Split):
            pair, plain = placement.pair, self.network.push_seconds(tokens)
            self.tally.placed.append((self.now, _names(pair)))
            self.tally.seconds += plain * self.true_cost(pair.prefill, pair.decode)
            self.tally.best_seconds += plain * self._best_mean_cost()
            yield from self._hand_off(router, pair, tokens, reservation)
            handle.report(placement, HandedOff(is_timed=True), self.now)
        yield self._chance.expovariate(1 / self._traffic.answer_seconds)
        reservation.release()
        handle.close(self.now)

    def _stream(self, load: Load) -> Process:
        yield self._chance.expovariate(1 / self._traffic.answer_seconds)
        load.end()

    def _hand_off(self, router: _Router, pair: Pair, tokens: int, reservation: Reservation) -> Process:
        """Prefill answers before it pushes, so a router learns of a push only from a later answer."""
        yield STEP_SECONDS + PREFILL_SECONDS_PER_TOKEN * tokens
        reservation.end_prefill()
        pushes = self._listed[pair.prefill.name].report(self.now)
        if doubted := router.push_times.learn(router.snapshots.at(self.now), pair.prefill, pushes, self.now):
            self.tally.doubts += [(self.now, _names(each)) for each in doubted]
            self._start_probes(router)
        yield from self._push(pair, tokens)
        yield STEP_SECONDS
        reservation.end_handoff()

    def _push(self, pair: Pair, tokens: int) -> Process:
        names, peer, number = _names(pair), _engine_id(pair.decode.name), next(self._push_numbers)
        listed, is_first = self._listed[pair.prefill.name], names not in self._met
        self._met.add(names)
        noise = self._chance.lognormvariate(0, NOISE) * (10 if self._chance.random() < OUTLIERS else 1)
        seconds = self.network.push_seconds(tokens) * self.true_cost(pair.prefill, pair.decode) * noise
        listed.write_began(number, peer, tokens, self.now)
        yield seconds
        listed.write_ended(number, True, self.now)
        if any(each.joined_at < self.endpoints[each.name].joined_at for each in (pair.prefill, pair.decode)):
            self._met.discard(names)  # one of its pods has moved, and the push has gone with it
            return
        listed.push_ended(PushRecord(peer, True, seconds, tokens=tokens, is_first=is_first), self.now)
        if not is_first:
            pushes = self._measured.pushes[names, PushKind.of(tokens, has_met=True)]
            pushes.count += 1
            pushes.tokens += tokens
            pushes.size += tokens * BYTES_PER_TOKEN
            pushes.seconds += seconds

    def _best_mean_cost(self) -> float:
        """Returns the mean cost that a solver achieves with fair shares, if it knows every true cost."""
        if self._best is None:
            prefills, decodes = ([e for e in self.endpoints.values() if e.role is role] for role in Role)
            size, ones = len(prefills), np.ones((1, len(prefills)))
            costs = [self.true_cost(prefill, decode) for prefill in prefills for decode in decodes]
            shares = vstack([kron(eye_array(size), ones), kron(ones, eye_array(size))])
            self._best = float(linprog(costs, A_eq=shares, b_eq=np.full(2 * size, 1 / size)).fun)
        return self._best


def _topology(endpoint: Endpoint) -> Topology:
    assert endpoint.identity
    return endpoint.identity.topology


def _names(pair: Pair) -> PairNames:
    return pair.prefill.name, pair.decode.name


def _engine_id(name: str) -> str:
    return f"{name}.1"
