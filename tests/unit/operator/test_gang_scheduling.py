"""Which gates are lifted, and who gives up nodes when half-placed engines wait for each other."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from kvpush_common import labels
from kvpush_operator.engines import engines_of
from kvpush_operator.plan.gang_scheduling import next_turn, releases
from kvpush_operator.views.nodes import NodeSpec, Taint
from tests.support.wide_pods import LONG_AGO, NOW, nodes, pod

NODES = nodes("a1", "a2", "a3", "a4", "b1")


def released(*pods):
    (engine,) = engines_of(pods)
    names = {pod.uid: pod.name for pod in pods}
    return {names[uid]: near and near.node for uid, near in releases(engine, NODES).items()}


def test_one_pod_goes_first_and_the_others_follow_it():
    assert released(pod("s-2", gated=True), pod("s-3", gated=True)) == {"s-2": None}
    assert released(pod("s-2", status={"phase": "Pending"}), pod("s-3", gated=True)) == {}
    assert released(pod("s-2", node="a1"), pod("s-3", gated=True)) == {"s-3": "a1"}
    assert released(pod("s-2", gated=True), pod("s-3", node="b1")) == {"s-2": "b1"}


def test_a_sibling_that_is_being_deleted_holds_nobody_to_its_zone():
    assert released(pod("s-0", gated=True), pod("s-1", node="b1", deletionTimestamp=NOW)) == {"s-0": None}


def test_with_no_node_all_go_for_an_autoscaler_to_see_unless_nothing_would_keep_them_in_one_zone():
    assert released(pod("s-0"), pod("s-1", gated=True)) == {"s-1": None}
    assert released(pod("s-0", efas=0), pod("s-1", gated=True, efas=0)) == {}


def engine(name, *held, pods=2, **more):
    places = [*held, *[None] * (pods - len(held))]
    return [pod(f"{name}-{n}", pods, node, **more) for n, node in enumerate(places)]


def turn(*engines, resting=(), now=NOW):
    found = next_turn(engines_of(pod for pods in engines for pod in pods), NODES, resting, now)
    return found and (found.engine.name, [each.name for each in found.to_delete])


def test_of_two_half_placed_engines_one_gets_the_others_node_and_no_third_may_take_it():
    assert turn(engine("x", "a1"), engine("y", "a2"), engine("z")) == ("x-0", ["y-0", "z-0"])


def test_an_engine_of_a_higher_priority_keeps_its_nodes_and_goes_first():
    def urgent(pods):
        return [replace(each, spec=replace(each.spec, priority=1)) for each in pods]

    assert turn(urgent(engine("x", "a1", "a2", pods=4)), engine("y", "a3")) is None
    assert turn(engine("x", "a1"), urgent(engine("y", "a2"))) == ("y-0", ["x-0"])


def test_the_engine_that_can_be_completed_wins_and_one_that_had_its_turn_lets_the_other_try():
    assert turn(engine("x", "a1", "a2", pods=4), engine("y", "a3")) == ("y-0", ["x-0"])
    assert turn(engine("x", "a1"), engine("y", "a2"), resting=[("", "x-0")]) == ("y-0", ["x-0"])


@pytest.mark.parametrize(
    "engines",
    [
        [engine("x", "a1"), engine("y")],
        [engine("x", "a1"), engine("y", "a2", "a3")],
        [engine("x", "a1"), engine("y", "b1")],
        [engine("x", "a1", pods=3), engine("y", "a2", pods=3)],
        [engine("x", "a1", selector={"pool": "x"}), engine("y", "a2", selector={"pool": "y"})],
    ],
    ids=["one alone", "the other is whole", "other zones", "it would complete neither", "other kinds of node"],
)
def test_nothing_is_deleted_in_vain(engines):
    assert turn(*engines) is None


def test_an_engine_that_cannot_be_completed_gives_way_to_a_smaller_one_that_has_no_node():
    assert turn(engine("x", "a1", "a2", "a3", pods=4), engine("y")) == ("y-0", ["x-0"])
    assert turn(engine("x", "a1"), engine("y", pods=1), engine("z", pods=1)) == ("y-0", ["x-0"])


def test_but_not_to_one_whose_peers_hold_it_to_another_zone():
    in_zone_b = {"annotations": {labels.TOPOLOGY_ANNOTATION: '{"zone": "b"}'}}
    assert (
        turn(engine("x", "a1", revision="other"), engine("y", pods=1), engine("p", "b1", pods=1, **in_zone_b)) is None
    )


def test_nor_to_one_that_a_taint_keeps_off_its_node():
    tainted = {name: replace(node, spec=NodeSpec((Taint("team", "NoSchedule"),))) for name, node in NODES.items()}
    assert next_turn(engines_of([*engine("x", "a1"), *engine("y", "a2")]), tainted, [], NOW) is None


def test_nor_before_stopping_pods_have_had_time_to_free_a_node():
    assert turn(engine("x", "a1"), engine("y", "a2"), now=LONG_AGO) is None


@given(st.lists(st.integers(2, 4), min_size=2, max_size=5), st.integers(1, 12), st.randoms(use_true_random=True))
def test_however_the_scheduler_hands_out_nodes_no_engine_is_left_that_the_half_placed_ones_could_complete(
    sizes, count, chance
):
    cluster = nodes(*(f"a{n}" for n in range(count)))
    held = {f"e{n}": [] for n in range(len(sizes))}
    size = dict(zip(held, sizes, strict=True))

    def schedule(held_back=()):
        free = [name for name in cluster if all(name not in own for own in held.values())]
        while free and (short := [name for name in held if len(held[name]) < size[name] and name not in held_back]):
            held[chance.choice(short)].append(free.pop())

    schedule()
    for _ in sizes:  # each turn completes an engine
        engines = engines_of(each for name in held for each in engine(name, *held[name], pods=size[name]))
        if found := next_turn(engines, cluster, [], NOW):
            losers = [each.name.removesuffix("-0") for each in found.to_delete]
            assert all(len(held[name]) < size[name] for name in losers)
            held |= {name: [] for name in losers}
            schedule(held_back=losers)
            schedule()
    half = {name: len(own) for name, own in held.items() if 0 < len(own) < size[name]}
    assert all(size[name] > sum(half.values()) for name in held if len(held[name]) < size[name])
