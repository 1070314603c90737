"""A seeded model of a fleet and its network, which drives the real estimator, planner and scheduler.

Only the pushes are made up. Routers warm and probe as `Prober` does, within the same budget.
"""

import heapq
import itertools
import math
import random
import time
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import eye_array, kron, vstack

from kvpush_connector.contract import Connector, Identity, PushKind, PushTime, Role, Topology
from kvpush_operator import engines
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.pairing.counters import Measurements
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import Urgency, next_probe, probe_sizes
from kvpush_router.fleet.push_times import PushTimes
from kvpush_router.fleet.snapshot import SnapshotCache
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import HandedOff
from kvpush_router.scheduling.placement import Split
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.settings import Settings

ENGINES_PER_NODE, NODES_PER_LEAF, LEAVES_PER_SPINE = 4, 4, 4
FIXED_SECONDS, SECONDS_PER_TOKEN, BYTES_PER_TOKEN = 0.001, 5e-6, 128 * 1024
MEAN_TOKENS, SECONDS_TO_ANSWER, ROUTERS = 2000, 2, 2
NOISE, OUTLIERS = 0.3, 0.01


@dataclass(frozen=True)
class Network:
    layer_costs: tuple[float, ...] = (1, 1, 1, 1)  # by how many layers a pair does not share
    bad_links: float = 0  # the share of pairs that are slow
    bad_link_cost: float = 5
    bad_node: bool = False  # three times as slow with everyone
    churn_seconds: float = math.inf  # between one pod's move and the next


@dataclass
class Tally:
    """Totals of users' pushes, in true seconds without the noise."""

    seconds: float = 0.0
    best_seconds: float = 0.0
    plans_vs_best: list[float] = field(default_factory=list)  # for each scrape, had the weights been followed exactly
    by_engine: dict[str, int] = field(default_factory=dict)


class Simulation:
    def __init__(
        self, size: int, network: Network, policy: PairingPolicy = PairingPolicy.LATENCY, seed: int = 1
    ) -> None:
        self.network, self.policy, self.now = network, policy, 0.0
        self.planner, self.tally = Planner(), Tally()
        self.plan_seconds: list[float] = []  # of CPU time
        self.changes: list[str] = []
        self._seed, self._chance = seed, random.Random(seed)
        self._scheduler = Scheduler(Settings(min_remote_prefill_tokens=0), self._chance)
        self._snapshots, self._push_times = SnapshotCache(), PushTimes()
        self._push_numbers = itertools.count(1)
        self._period = max(1, size // 64)  # as the operator's scrapes are paced
        self._nodes = max(2, 2 * size // ENGINES_PER_NODE)
        self._answering: list[tuple[float, int, Reservation]] = []
        self._order, self._next_churn = itertools.count(), network.churn_seconds
        places = self._chance.sample(range(2 * size), 2 * size)
        self.endpoints = {
            f"{role}-{n}": self._endpoint(f"{role}-{n}", role, places.pop() // ENGINES_PER_NODE)
            for role in Role
            for n in range(size)
        }
        self._fleet_changed()

    def run(self, seconds: float, requests_per_engine_second: float = 0.5) -> None:
        end = self.now + seconds
        while self.now < end:
            measured = Measurements()
            self._probe(measured)
            count = round(requests_per_engine_second * self._period * len(self.endpoints) / 2)
            for _ in range(count):
                self.now += self._period / count
                self._serve(measured)
            if self.now >= self._next_churn:
                self._move_a_pod()
            self._plan(measured)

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
        return cost

    def _endpoint(self, name: str, role: Role, node: int) -> Endpoint:
        leaf = node // NODES_PER_LEAF if self._nodes > NODES_PER_LEAF else node // 2
        topology = Topology(str(node), "a", None, ("core", f"spine-{leaf // LEAVES_PER_SPINE}", f"leaf-{leaf}"))
        identity = Identity(f"{name}.1", role, Connector.KV_PUSH, "", 1, 1, topology=topology)
        return Endpoint(f"http://{name}", role, Connector.KV_PUSH, identity, self.now)

    def _fleet_changed(self) -> None:
        self._snapshots.set_endpoints(list(self.endpoints.values()))
        self._best: float | None = None
        self._plan_cost: float | None = None

    def _move_a_pod(self) -> None:
        self._next_churn += self.network.churn_seconds
        old = self._chance.choice(list(self.endpoints.values()))
        self.endpoints[old.name] = self._endpoint(old.name, old.role, self._chance.randrange(self._nodes))
        self._fleet_changed()

    def _plan(self, measured: Measurements) -> None:
        ready = [engines.Endpoint(each.name, each.role, "key", _topology(each)) for each in self.endpoints.values()]
        began = time.thread_time()
        update = self.planner.update(ready, measured, self.policy, Fabric(), self.now)
        self.plan_seconds.append(time.thread_time() - began)
        if update:
            self._snapshots.set_plan(update.plan)
            self.changes += [update.why] if update.why else []
            self._plan_cost = None
        if self._plan_cost is None:
            planned = (
                (self.endpoints[p], self.endpoints[d], pair.weight)
                for (p, d), pair in self.planner.plan.pairs().items()
            )
            self._plan_cost = sum(w * self.true_cost(p, d) for p, d, w in planned if w) / (len(self.endpoints) / 2)
        self.tally.plans_vs_best.append(self._plan_cost / self._best_mean_cost())

    def _probe(self, measured: Measurements) -> None:
        if self._snapshots.plan is None:
            return
        budget = ROUTERS * self._period * Settings.probes_per_minute / 60
        pairs = self._snapshots.at(self.now).pairs()
        for (urgency, due_at), pair in sorted(((next_probe(pair), pair) for pair in pairs), key=lambda each: each[0]):
            is_new = urgency is Urgency.NEW
            if due_at <= self.now and (is_new or (budget := budget - 1) >= 0):
                pair.health.wants_probe = False
                for tokens in probe_sizes(pair) * (ROUTERS if is_new else 1):
                    self._push(pair, tokens, measured)
                    pair.health.record_push(tokens, is_timed=True, now=self.now)
                pair.health.record_passed_probe(self.now)

    def _serve(self, measured: Measurements) -> None:
        while self._answering and self._answering[0][0] <= self.now:
            heapq.heappop(self._answering)[2].release()
        if self._snapshots.plan is None:
            return
        tokens = round(self._chance.expovariate(1 / MEAN_TOKENS)) + 1
        request = self._scheduler.begin(RequestFacts(tokens))
        placement = self._scheduler.schedule(request, self._snapshots.at(self.now), self.now)
        assert isinstance(placement, Split)
        pair, reservation = placement.pair, self._scheduler.reserve(request, placement)
        # Here a handoff takes no time, so only the answer stays as load.
        reservation.end_prefill()
        reservation.end_handoff()
        heapq.heappush(self._answering, (self.now + SECONDS_TO_ANSWER, next(self._order), reservation))
        plain = FIXED_SECONDS + SECONDS_PER_TOKEN * tokens
        self.tally.seconds += plain * self._push(pair, tokens, measured)
        self._scheduler.report(request, placement, HandedOff(is_timed=True), self.now)
        self.tally.best_seconds += plain * self._best_mean_cost()
        for endpoint in (pair.prefill, pair.decode):
            self.tally.by_engine[endpoint.name] = self.tally.by_engine.get(endpoint.name, 0) + 1

    def _push(self, pair: Pair, tokens: int, measured: Measurements) -> float:
        cost, kind = self.true_cost(pair.prefill, pair.decode), PushKind.of(tokens, pair.health.has_met)
        noise = self._chance.lognormvariate(0, NOISE) * (10 if self._chance.random() < OUTLIERS else 1)
        seconds = (FIXED_SECONDS + SECONDS_PER_TOKEN * tokens) * cost * noise
        if kind is not PushKind.FIRST:
            pushes = measured.pushes[(pair.prefill.name, pair.decode.name), kind]
            pushes.count += 1
            pushes.tokens += tokens
            pushes.size += tokens * BYTES_PER_TOKEN
            pushes.seconds += seconds
        if kind is PushKind.LARGE:
            push = PushTime(pair.decode.name, tokens, seconds, next(self._push_numbers))
            self._push_times.learn(self._snapshots.at(self.now), pair.prefill, [push], self.now)
        return cost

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
