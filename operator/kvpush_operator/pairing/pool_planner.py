"""Plans one pool: which of its pairs exist, what each costs, and what share of the traffic each gets."""

import math
from collections.abc import Container, Mapping
from statistics import median, median_low

import numpy as np

from kvpush_common.plan import PairState, Plan, PlannedPair
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.pairing.costs import MEDIAN_ERROR, SMALLEST_FAULT, Costs, Pace, Paces
from kvpush_operator.pairing.history import History, PairHistory
from kvpush_operator.pairing.paths import NodePair, Path, regroup
from kvpush_operator.pairing.peers import choose_new_pairs
from kvpush_operator.pairing.pool import Pair, Pool
from kvpush_operator.pairing.weights import weigh


class PoolPlanner:
    def __init__(self, pool: Pool, history: History, published: Plan) -> None:
        """Starts from the costs in the published plan, so that a restarted operator plans on without a jump."""
        self.pool, self._history = pool, history
        self.costs = Costs(
            dict(published.layer_steps.get(pool.name, {})),
            {name: round(math.log(factor), 3) for name, factor in published.slow_engines.items() if factor > 1},
            {pair: round(math.log(p.slowdown), 3) for pair, p in published.pairs().items() if p.slowdown > 1},
        )
        self._paths: dict[NodePair, Path] = {}
        self._failing: set[Pair] = set()  # by their own handoffs, or by those of their path
        # Choosing peers and solving for weights are both slow, so each is redone only when its input has changed.
        self._peers_chosen_for: set[Pair] | None = None  # the pairs that were unhealthy then
        self._solved_for: dict[Pair, float] = {}
        self._solution: dict[Pair, float] = {}

    def follow(self, pool: Pool, stayed: Container[str]) -> None:
        """Takes the pool's new endpoints, and forgets the costs of those that left or moved."""
        self.pool, self._peers_chosen_for = pool, None
        costs = self.costs
        costs.endpoints = {
            name: cost for name, cost in costs.endpoints.items() if name in stayed and name in pool.places
        }
        costs.links = {p: cost for p, cost in costs.links.items() if p in self._history.pairs and p[0] in pool.places}

    def add_missing_pairs(self, policy: PairingPolicy) -> None:
        """Gives more peers to each endpoint that is short of healthy ones."""
        costs, pairs = self._costs_under(policy), self._pairs()
        avoided = costs.slowdowns().keys() | self._failing
        unhealthy = {pair for pair in pairs if pair in avoided or self._history.pairs[pair].is_failing}
        if self._peers_chosen_for == unhealthy:
            return
        self._peers_chosen_for = unhealthy
        layers = np.array([costs.layer(distance) for distance in range(self.pool.distances.max() + 1)])
        for pair in sorted(choose_new_pairs(self.pool, pairs, unhealthy, layers[self.pool.distances])):
            self._history.pairs[pair] = PairHistory()
        self._paths = regroup(self._paths, self.pool, self._pairs())
        self._note_path_costs()

    def plan(self, policy: PairingPolicy, published: Mapping[Pair, PlannedPair]) -> dict[Pair, PlannedPair]:
        history, paces = self._history, self._learn()
        self._find_failing()
        self.add_missing_pairs(policy)  # now, so that a fault and the spare peers for it are one change of the plan
        self._find_failing()  # a new pair may be on a broken path

        pairs, slowdowns = self._pairs(), self.costs.slowdowns()
        cost = {pair: math.exp(each) for pair, each in self._costs_under(policy).of(self.pool, pairs).items()}
        working = {pair: cost[pair] for pair in pairs if pair not in self._failing}
        has_working_pair = {name for pair in working for name in pair}
        # A prefill endpoint whose pairs all fail still needs weights, in case a router finds that one works.
        last_resorts = [pair for pair in pairs if pair[0] not in has_working_pair]
        weights = self._solve(working) | weigh(dict.fromkeys(last_resorts, 1.0))

        def state(pair: Pair) -> PairState:
            if pair not in working:
                return PairState.QUARANTINED if has_working_pair.issuperset(pair) else PairState.FAILING
            is_slow = pair in slowdowns or not self.costs.endpoints.keys().isdisjoint(pair)
            return PairState.SLOW if is_slow else PairState.OK

        def figures(pair: Pair) -> tuple[float | None, float | None]:
            if pair in paces:
                per_token = math.exp(paces[pair].median)
                return significant(per_token * history.fixed_tokens), significant(per_token)
            return (old.fixed_seconds, old.seconds_per_token) if (old := published.get(pair)) else (None, None)

        return {
            pair: PlannedPair(
                round(weights.get(pair, 0.0), 3),
                state(pair),
                round(cost[pair], 3),
                significant(math.exp(slowdowns[pair]), 5) if pair in slowdowns else 1.0,
                *figures(pair),
            )
            for pair in pairs
        }

    def _learn(self) -> Paces:
        """Tests each new sample, forgets the samples from before a change, and revises the costs."""
        history, pairs, changed, paces = self._history, self._pairs(), set(), {}
        measured = {pair: each for pair in pairs if (each := history.pairs[pair]).samples}
        expected, links = self.costs.of(self.pool, measured), self.costs.links
        left = {pair: history.pace(each.samples[-1]) - expected[pair] for pair, each in measured.items()}
        # Each is compared with the other links' newest, so that a busy host or fabric, which slows all, blames none.
        # A busy spell need not slow a link that is slow already, so it does not make that link look faster either.
        slow = self.costs.slowdowns()
        newest = median_low([pace for pair, pace in left.items() if pair not in slow] or [0])
        quiet = newest if self.costs.usual is None else min(newest, self.costs.usual)
        surprises = {
            pair: max(left[pair] - newest, 0) + min(left[pair] - (quiet if pair in slow else newest), 0)
            for pair in history.fresh
            if pair in measured
        }
        for pair in self._test_paths(surprises):
            measured.pop(pair, None)
            surprises.pop(pair, None)
        for pair, surprise in surprises.items():
            if run := measured[pair].test.add(surprise, history.noise, len(pairs)):
                measured[pair].keep_newest(run)
                # A probe can be slower than users' pushes, so a link that is over halfway back is taken as healed.
                if pair in links and left[pair] - newest < -links[pair] / 2:
                    del links[pair]
                else:
                    changed.add(pair)
        for pair, each in measured.items():
            error = MEDIAN_ERROR * history.noise / math.sqrt(len(each.samples))
            paces[pair] = Pace(median(map(history.pace, each.samples)), error)
        if paces:
            self.costs.revise(self.pool, paces, changed, is_mostly_measured=2 * len(paces) >= len(pairs))
        return paces

    def _test_paths(self, surprises: Mapping[Pair, float]) -> list[Pair]:
        """Returns the pairs of the paths that have changed. All that was measured of each of those is forgotten."""
        changed: list[Pair] = []
        for path in self._paths.values():
            for pair in (pair for pair in path.pairs if pair in surprises):
                if step := path.add_push(pair, surprises[pair], self._history.noise, len(self._paths)):
                    # The step is from what was expected, which includes any link that was blamed before its path.
                    was = path.cost + median_low(self.costs.links.get(each, 0) for each in path.pairs)
                    path.cost = round(was + step, 3) if was + step > max(SMALLEST_FAULT, was / 2) else 0
                    changed += path.pairs
                    break
        for pair in changed:
            self.costs.links.pop(pair, None)
            self._history.pairs[pair] = PairHistory(self._history.pairs[pair].failures)
        self._note_path_costs()
        return changed

    def _note_path_costs(self) -> None:
        self.costs.paths = {pair: path.cost for path in self._paths.values() if path.cost for pair in path.pairs}

    def _find_failing(self) -> None:
        history = self._history
        own = {pair for pair in self._pairs() if history.pairs[pair].is_failing}
        paths = self._paths.values()
        broken = [path for path in paths if path.is_broken(own, not history.just_worked.isdisjoint(path.pairs))]
        self._failing = own.union(*(path.pairs for path in broken))

    def _solve(self, costs: dict[Pair, float]) -> dict[Pair, float]:
        if costs != self._solved_for:
            self._solved_for, self._solution = costs, weigh(costs)
        return self._solution

    def _costs_under(self, policy: PairingPolicy) -> Costs:
        """Returns the costs that the policy plans with: the measured ones, the topology's first guess, or none."""
        if policy is PairingPolicy.UNIFORM:
            return Costs(dict.fromkeys(range(self.pool.distances.max() + 1), 0.0))
        return self.costs if policy is PairingPolicy.LATENCY else Costs()

    def _pairs(self) -> list[Pair]:
        return [pair for pair in self._history.pairs if pair[0] in self.pool.places]


def significant(value: float, digits: int = 3) -> float:
    """Rounds to that many significant digits, which keeps the plan small and steady."""
    return float(f"{value:.{digits}g}")
