"""Plans one resource's pairing over time. Measurements go in about once a second, and now and then a plan comes out.

Each update does the same five things:

1. It follows the endpoints. What was measured of one that has left, or has moved to another node, is forgotten.
2. It adds pairs for endpoints that are short of healthy peers. Pairs are never taken away from endpoints that stay.
3. It adds the new measurements to each pair's history.
4. It revises each pool's costs, and weighs the pairs so that pushes are quickest while every endpoint keeps its share.
5. It drafts a plan from all pools, and publishes it if it differs enough from the last.

The state is split the same way: a `History`, one `PoolPlanner` for each pool, and a `Publisher`. Each starts from the
published plan, so a restarted operator loses only the recent samples.
"""

import math
from collections.abc import Sequence
from statistics import median

import msgspec

from kvpush_common.plan import Plan, PlannedPair, plan_of
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.counters import Measurements
from kvpush_operator.pairing.findings import Fabric, judge
from kvpush_operator.pairing.history import History
from kvpush_operator.pairing.pool import Pair, form_pools
from kvpush_operator.pairing.pool_planner import PoolPlanner, significant
from kvpush_operator.pairing.publishing import Publisher, Update


class Planner:
    def __init__(self, published: Plan | None = None) -> None:
        self._publisher = Publisher(published or Plan())
        self._history = History(self.plan)
        self._endpoints: dict[str, Endpoint] = {}
        self._pools: dict[str, PoolPlanner] = {}

    @property
    def plan(self) -> Plan:
        """The plan that was last published."""
        return self._publisher.plan

    def update(
        self, endpoints: Sequence[Endpoint], new: Measurements, policy: PairingPolicy, fabric: Fabric, now: float
    ) -> Update | None:
        """Takes the ready endpoints and the measurements since the last call. Returns a plan to publish, if any."""
        self._follow(endpoints)
        for pool in self._pools.values():
            pool.add_missing_pairs(policy)
        self._history.add(new)
        pairs: dict[Pair, PlannedPair] = {}
        for pool in self._pools.values():
            pairs |= pool.plan(policy, self._publisher.pairs)
        return self._publisher.offer(self._draft(pairs, policy, fabric), pairs, self._history, fabric, now)

    def _follow(self, endpoints: Sequence[Endpoint]) -> None:
        by_name: dict[str, Endpoint] = {endpoint.name: endpoint for endpoint in endpoints}
        if by_name == self._endpoints:
            return
        stayed = {name for name, endpoint in by_name.items() if self._endpoints.get(name, endpoint) == endpoint}
        self._endpoints, pools = by_name, form_pools(endpoints)
        self._history.keep(stayed, {name: pool.name for pool in pools for name in pool.places if name in stayed})
        self._pools = {p.name: self._pools.get(p.name) or PoolPlanner(p, self._history, self.plan) for p in pools}
        for pool in pools:
            self._pools[pool.name].follow(pool, stayed)

    def _draft(self, pairs: dict[Pair, PlannedPair], policy: PairingPolicy, fabric: Fabric) -> Plan:
        history, costs = self._history, {name: pool.costs for name, pool in self._pools.items()}
        with_fixed_time = 1 + history.fixed_tokens / history.typical_tokens
        usual = [math.exp(each.usual) * with_fixed_time for each in costs.values() if each.usual is not None]
        slow = {name: cost for each in costs.values() for name, cost in each.endpoints.items()}
        plan = plan_of(
            pairs,
            version=self.plan.version,
            policy=str(policy),
            health=self.plan.health,
            typical_tokens=round(history.typical_tokens),
            seconds_per_token=significant(median(usual)) if usual else self.plan.seconds_per_token,
            bytes_per_token=history.bytes_per_token,
            slow_engines={name: significant(math.exp(cost), 5) for name, cost in slow.items()},
            layer_steps={name: dict(each.steps) for name, each in costs.items()},
        )
        return msgspec.structs.replace(plan, health=judge(plan, self._endpoints, fabric, history.peer_slots))
