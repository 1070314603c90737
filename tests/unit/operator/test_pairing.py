import pytest

from kvpush_operator.planning.pairing import Bandwidths, Totals, next_plan

PEERS = {"p": ["fast", "slow"]}


def test_weights_follow_bandwidth():
    plan = next_plan(PEERS, {("p", "fast"): 900, ("p", "slow"): 100}, None)
    assert plan.weights == {"p": {"fast": 0.9, "slow": 0.1}}


def test_an_unmeasured_peer_gets_an_even_share():
    assert next_plan(PEERS, {("p", "fast"): 900}, None).weights == {"p": {"fast": 0.5, "slow": 0.5}}


def test_noise_does_not_change_the_plan():
    old = next_plan(PEERS, {}, None)
    assert next_plan(PEERS, {("p", "fast"): 105, ("p", "slow"): 100}, old) == old


def test_a_counter_reset_is_not_a_measurement():
    bandwidths = Bandwidths()
    bandwidths.observe(("p", "d"), Totals(seconds=10, size=1000))
    bandwidths.observe(("p", "d"), Totals(seconds=1, size=100))
    assert bandwidths.of({("p", "d")}) == {("p", "d"): pytest.approx(100)}
