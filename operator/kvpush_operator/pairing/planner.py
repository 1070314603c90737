"""One resource's pairing, over time: measurements go in, and now and then a new plan comes out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import msgspec
import numpy as np

from kvpush_common.plan import BROKEN_STATES, Health, PairState, Plan, PlannedPair, plan_of
from kvpush_connector.contract import PushKind
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.pairing.costs import Costs
from kvpush_operator.pairing.counters import News
from kvpush_operator.pairing.estimates import FAILURES_IN_A_ROW, Estimate, Noise, PairHistory
from kvpush_operator.pairing.findings import FABRIC_FAULTS, Fabric, explain, judge
from kvpush_operator.pairing.pool import Member, Pair, Pool, form_pools
from kvpush_operator.pairing.support import extend_support
from kvpush_operator.pairing.transport import weigh

FIRST_FIGURES_SECONDS = 5
FRESH_FIGURES_SECONDS = 60
STALE_FIGURE = math.log(1.5)


@dataclass(frozen=True)
class Update:
    plan: Plan
    why: str | None  # none when only its figures are fresher
    is_worse: bool = False
    alarm: Health | None = None  # a new fault of the fabric, which a change of plan at the same time does not explain


class Planner:
    def __init__(self, published: Plan | None = None) -> None:
        self.plan = published or Plan()
        self._planned = self.plan.pairs()
        self._published_at = -math.inf
        self._history = {
            pair: PairHistory(FAILURES_IN_A_ROW * (planned.state in BROKEN_STATES))
            for pair, planned in self._planned.items()
        }
        self._members: dict[str, Member] = {}
        self._pools: list[Pool] = []
        self._costs: dict[str, Costs] = {}
        self._solved: dict[str, tuple[dict[Pair, float], dict[Pair, float]]] = {}  # each pool's last costs and weights
        self._extended_for: dict[str, set[Pair]] = {}  # each pool's unhealthy pairs, when its peers were last chosen
        self._peer_slots: dict[str, int] = {}
        self._tokens, self._bytes_per_token = self.plan.typical_tokens, self.plan.bytes_per_token
        self._misses = Noise()
        self._noise, self._usual_fixed = self._misses.level(), 0.0

    def update(
        self, members: Sequence[Member], news: News, policy: PairingPolicy, fabric: Fabric, now: float
    ) -> Update | None:
        self._follow(members)
        for pool in self._pools:
            self._extend(pool, policy)
        self._measure(news)
        pairs: dict[Pair, PlannedPair] = {}
        for pool in self._pools:
            pairs |= self._plan_pool(pool, policy)
        plan = self._draft(pairs, policy, fabric)

        why: str | None
        if _decisions(pairs) != _decisions(self._planned):
            plan = msgspec.structs.replace(plan, version=plan.version + 1)
            why = f"Plan {plan.version}: {explain(self.plan, plan)}."
        elif plan.health.reason != self.plan.health.reason:
            why = plan.health.message if False in (plan.health.ok, self.plan.health.ok) else None
        elif (plan.health, plan.policy) != (self.plan.health, self.plan.policy) or self._figures_are_stale(pairs, now):
            why = None
        else:
            return None
        has_turned_bad = plan.health.ok is False and plan.health.reason != self.plan.health.reason
        is_worse = has_turned_bad or bool(_troubled(pairs) - _troubled(self._planned))
        is_untold = has_turned_bad and plan.health.reason in FABRIC_FAULTS and plan.version != self.plan.version
        self.plan, self._planned, self._published_at = plan, pairs, now
        return Update(plan, why, is_worse, plan.health if is_untold else None)

    def _follow(self, members: Sequence[Member]) -> None:
        """Forgets what was known of engines that have left, or moved to another node."""
        now = {member.name: member for member in members}
        if now == self._members:
            return
        stayed = {name for name, member in now.items() if self._members.get(name, member) == member}
        self._members, self._pools = now, form_pools(members)
        self._extended_for = {}
        pool_of = {name: pool.name for pool in self._pools for name in pool.places if name in stayed}
        self._history = {(p, d): h for (p, d), h in self._history.items() if pool_of.get(p, 0) == pool_of.get(d)}
        self._peer_slots = {name: used for name, used in self._peer_slots.items() if name in stayed}
        self._costs = {pool.name: self._costs.get(pool.name) or self._recall(pool) for pool in self._pools}
        self._solved = {name: solved for name, solved in self._solved.items() if name in self._costs}
        for name, costs in self._costs.items():
            costs.engines = {engine: cost for engine, cost in costs.engines.items() if pool_of.get(engine) == name}
            costs.links = {p: cost for p, cost in costs.links.items() if p in self._history and pool_of[p[0]] == name}

    def _recall(self, pool: Pool) -> Costs:
        """From the published plan, after a restart."""
        return Costs(
            dict(self.plan.layer_steps.get(pool.name, {})),
            {name: round(math.log(factor), 3) for name, factor in self.plan.slow_engines.items() if factor > 1},
            {pair: round(math.log(p.slowdown), 3) for pair, p in self._planned.items() if p.slowdown > 1},
        )

    def _extend(self, pool: Pool, policy: PairingPolicy) -> None:
        costs, pairs = self._costs_under(policy, pool), self._pairs_of(pool)
        unhealthy = {pair for pair in pairs if pair in costs.links or self._history[pair].is_failing}
        if self._extended_for.get(pool.name) == unhealthy:
            return
        self._extended_for[pool.name] = unhealthy
        layers = np.array([costs.layer(distance) for distance in range(pool.distances.max() + 1)])
        for pair in sorted(extend_support(pool, pairs, unhealthy, layers[pool.distances])):
            self._history[pair] = PairHistory()

    def _measure(self, news: News) -> None:
        self._peer_slots |= news.peer_slots
        for pair in (news.succeeded.keys() | news.failed.keys()) & self._history.keys():
            self._history[pair].add_outcomes(news.succeeded[pair], news.failed[pair])
        for (pair, kind), pushes in news.pushes.items():
            if pair in self._history and min(pushes.count, pushes.seconds, pushes.tokens) > 0:
                sample = pushes.tokens / pushes.count, pushes.seconds / pushes.count
                if kind is PushKind.LARGE:
                    self._misses.add(sample, self._history[pair].estimate)
                    self._tokens += 0.05 * (sample[0] - self._tokens)
                    self._bytes_per_token = round(pushes.size / pushes.tokens) or None
                self._history[pair].add(sample, kind is PushKind.SMALL, self._usual_fixed, self._noise)
        fixed = [h.estimate.fixed for h in self._history.values() if h.estimate and h.knows_its_fixed_cost]
        self._noise, self._usual_fixed = self._misses.level(), median(fixed or [0.0])

    def _plan_pool(self, pool: Pool, policy: PairingPolicy) -> dict[Pair, PlannedPair]:
        pairs = self._pairs_of(pool)
        estimates = {pair: estimate for pair in pairs if (estimate := self._history[pair].estimate)}
        measured = self._costs[pool.name]
        measured.revise(pool, estimates, len(pairs), self._tokens, self._noise)
        self._extend(pool, policy)  # at once, so that a fault and its spare peers are one change
        pairs, planning = self._pairs_of(pool), self._costs_under(policy, pool)
        cost = {pair: round(math.exp(planning.of(pair, pool.distance(pair))), 9) for pair in pairs}

        working = {pair: cost[pair] for pair in pairs if not self._history[pair].is_failing}
        if pool.name not in self._solved or self._solved[pool.name][0] != working:
            self._solved[pool.name] = working, weigh(working)
        has_a_path = {name for pair in working for name in pair}
        last_paths = [pair for pair in pairs if pair[0] not in has_a_path]
        weights = self._solved[pool.name][1] | weigh(dict.fromkeys(last_paths, 1.0))

        def state(pair: Pair) -> PairState:
            if pair not in working:
                return PairState.QUARANTINED if has_a_path.issuperset(pair) else PairState.FAILING
            return (
                PairState.OK
                if pair not in measured.links and measured.engines.keys().isdisjoint(pair)
                else PairState.SLOW
            )

        return {
            pair: PlannedPair(
                round(weights.get(pair, 0.0), 3),
                state(pair),
                round(cost[pair], 3),
                _rounded(math.exp(measured.links.get(pair, 0)), 5),
                *self._figures(pair, estimates.get(pair)),
            )
            for pair in pairs
        }

    def _costs_under(self, policy: PairingPolicy, pool: Pool) -> Costs:
        if policy is PairingPolicy.UNIFORM:
            return Costs(dict.fromkeys(range(pool.distances.max() + 1), 0.0))
        return self._costs[pool.name] if policy is PairingPolicy.LATENCY else Costs()

    def _pairs_of(self, pool: Pool) -> list[Pair]:
        return [pair for pair in self._history if pair[0] in pool.places]

    def _figures(self, pair: Pair, estimate: Estimate | None) -> tuple[float | None, float | None]:
        if estimate:
            return _rounded(estimate.fixed), _rounded(estimate.per_token)
        published = self._planned.get(pair)
        return (published.fixed_seconds, published.seconds_per_token) if published else (None, None)

    def _draft(self, pairs: dict[Pair, PlannedPair], policy: PairingPolicy, fabric: Fabric) -> Plan:
        usual = [math.exp(costs.usual) / self._tokens for costs in self._costs.values() if costs.usual is not None]
        plan = plan_of(
            pairs,
            version=self.plan.version,
            policy=str(policy),
            health=self.plan.health,
            typical_tokens=round(self._tokens),
            seconds_per_token=_rounded(median(usual)) if usual else self.plan.seconds_per_token,
            bytes_per_token=self._bytes_per_token,
            slow_engines={
                n: _rounded(math.exp(c), 5) for costs in self._costs.values() for n, c in costs.engines.items()
            },
            layer_steps={name: dict(costs.steps) for name, costs in self._costs.items()},
        )
        return msgspec.structs.replace(plan, health=judge(plan, self._members, fabric, self._peer_slots))

    def _figures_are_stale(self, pairs: Mapping[Pair, PlannedPair], now: float) -> bool:
        """Noise alone must not cause a write, so figures are refreshed only when some were missing or are far off."""
        waited, drifts = now - self._published_at, [0.0]
        for pair, fresh in pairs.items():
            old, new = _seconds(self._planned[pair], self._tokens), _seconds(fresh, self._tokens)
            if new and not old and waited >= FIRST_FIGURES_SECONDS:
                return True
            drifts += [abs(math.log(new / old))] if new and old else []
        return waited >= FRESH_FIGURES_SECONDS and max(drifts) > max(STALE_FIGURE, 3 * self._noise)


def _decisions(pairs: Mapping[Pair, PlannedPair]) -> dict[Pair, tuple[float, PairState]]:
    return {pair: (planned.weight, planned.state) for pair, planned in pairs.items()}


def _troubled(pairs: Mapping[Pair, PlannedPair]) -> set[tuple[Pair, PairState]]:
    return {(pair, planned.state) for pair, planned in pairs.items() if planned.state is not PairState.OK}


def _seconds(pair: PlannedPair, tokens: float) -> float:
    return (pair.fixed_seconds or 0) + (pair.seconds_per_token or 0) * tokens


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
