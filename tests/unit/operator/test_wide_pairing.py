"""Pairing the endpoints of data-parallel engines, whose pairs are many and each see few pushes."""

import random
from collections import Counter

import pytest

from kvpush_common.plan import PairState
from kvpush_connector.contract import PushKind, Role, Topology
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.counters import Measurements, Pushes
from kvpush_operator.pairing.findings import PEER_SLOTS, Fabric
from kvpush_operator.pairing.planner import Planner


def role_of(role, count, ranks=1, stages=1, has_siblings=True):
    """Eight to a node. p2.5 is the sixth endpoint on node p2."""
    names = (f"{role[0]}{n // 8}.{n % 8}" for n in range(count))
    return [Endpoint(n, role, "", Topology(n.partition(".")[0]), ranks, None, stages, has_siblings) for n in names]


def nodes_of(pair):
    return "".join(name.partition(".")[0] for name in pair)


class Fleet:
    """32 by 32. Each second, one pair in eight has a push."""

    def __init__(self, has_siblings=True):
        self.endpoints = [each for role in Role for each in role_of(role, 32, has_siblings=has_siblings)]
        self.planner, self.chance, self.now = Planner(), random.Random(1), 0
        self.run(40)

    def run(self, seconds, is_slow=lambda pair: False, fails=lambda pair: False):
        for _ in range(seconds):
            measured, self.now = Measurements(), self.now + 1
            for pair in (pair for pair in self.planner.plan.pairs() if self.chance.random() < 1 / 8):
                (measured.failed if fails(pair) else measured.succeeded)[pair] += 1
                if not fails(pair):
                    took = 0.1 * self.chance.lognormvariate(0, 0.15) * (4 if is_slow(pair) else 1)
                    measured.pushes[pair, PushKind.LARGE] = Pushes(1, took, 1000, 1e8)
            self.planner.update(self.endpoints, measured, PairingPolicy.LATENCY, Fabric(), self.now)

    def pairs(self, *states):
        return {pair for pair, planned in self.planner.plan.pairs().items() if planned.state in states}

    def on(self, nodes):
        return {pair for pair in self.planner.plan.pairs() if nodes_of(pair) == nodes}


def on_the_path(pair):
    return nodes_of(pair) == "p0d1"


def test_a_slow_path_is_avoided_and_taken_back_as_a_whole_long_before_its_pairs_could_be_one_by_one():
    fleet, one_by_one = Fleet(), Fleet(has_siblings=False)
    for each in (fleet, one_by_one):
        each.run(4, is_slow=on_the_path)
    assert fleet.pairs(PairState.SLOW) == fleet.on("p0d1")
    assert len(one_by_one.pairs(PairState.SLOW)) < 3
    assert sum(fleet.planner.plan.pairs()[pair].weight for pair in fleet.on("p0d1")) < 0.1
    fleet.run(30, is_slow=on_the_path)
    assert (fleet.pairs(PairState.SLOW), fleet.planner.plan.slow_engines) == (fleet.on("p0d1"), {})
    fleet.run(4)
    assert not fleet.pairs(PairState.SLOW)


def test_one_slow_endpoint_or_link_does_not_condemn_its_neighbours():
    fleet = Fleet()
    link = min(fleet.on("p2d2"))
    fleet.run(90, is_slow=lambda pair: pair == link or pair[1] == "d1.3")
    assert fleet.pairs(PairState.SLOW) == {
        pair for pair in fleet.planner.plan.pairs() if pair == link or pair[1] == "d1.3"
    }


def test_a_broken_path_is_given_up_before_each_of_its_pairs_has_failed_and_one_success_reopens_it():
    fleet = Fleet()
    fleet.run(8, fails=on_the_path)
    assert fleet.pairs(PairState.QUARANTINED) == fleet.on("p0d1")
    fleet.run(2)
    assert len(fleet.pairs(PairState.QUARANTINED)) < len(fleet.on("p0d1")) / 2


def test_a_failing_endpoint_does_not_break_its_paths():
    fleet = Fleet()
    fleet.run(30, fails=lambda pair: pair[0] == "p0.0")
    assert {pair[0] for pair in fleet.pairs(PairState.QUARANTINED, PairState.FAILING)} == {"p0.0"}


@pytest.mark.parametrize(
    ("prefills", "ranks", "stages", "decodes"), [(32, 1, 1, 32), (256, 1, 1, 512), (16, 8, 2, 16), (32, 8, 1, 64)]
)
def test_no_rank_uses_more_than_a_quarter_of_its_peer_slots(prefills, ranks, stages, decodes):
    planner, endpoints = Planner(), [*role_of(Role.PREFILL, prefills, ranks, stages), *role_of(Role.DECODE, decodes)]
    planner.update(endpoints, Measurements(), PairingPolicy.LATENCY, Fabric(), 0)
    peers = Counter(name for pair in planner.plan.pairs() for name in pair)
    slots = [peers[each.name] * (ranks * stages if each.role is Role.DECODE else 1) for each in endpoints]
    assert min(slots) >= 2 and max(slots) <= (PEER_SLOTS + 1) / 4
