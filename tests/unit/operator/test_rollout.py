from dataclasses import replace

import pytest

from kvpush_connector.contract import Role
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.plan.engine_sets import EngineSet, Goal
from kvpush_operator.plan.rollout import next_step


def counts(sets):
    return " ".join(
        f"{engine_set.revision}:{engine_set.replicas}" for engine_set in sorted(sets, key=lambda g: g.revision)
    )


def roll(prefill, decode, new_key="new", surge=0, unavailable=1, edited=tuple(Role), works=True):
    """Each distinct step until nothing moves. Old revisions are P and D, and new ones p and d."""
    sizes = {Role.PREFILL: prefill, Role.DECODE: decode}
    sets = [EngineSet(role, role[0].upper(), "old", (True,) * size) for role, size in sizes.items()]
    revisions = {role: role[0] if role in edited else role[0].upper() for role in Role}
    goals = {role: Goal(revisions[role], new_key, size, surge, unavailable) for role, size in sizes.items()}
    steps = []
    for _ in range(50):
        sets = next_step(sets, goals)
        if counts(sets) not in steps[-1:]:
            steps.append(counts(sets))
        sets = [replace(g, stopping=0, ready=(works or g.revision.isupper(),) * g.replicas) for g in sets]
    return steps


def test_two_by_two_replaces_a_pair_at_a_time():
    assert roll(2, 2) == ["D:1 P:1 d:0 p:0", "D:1 P:1 d:1 p:1", "D:0 P:0 d:1 p:1", "D:0 P:0 d:2 p:2"]


def test_one_by_one_with_no_spare_gpu_lets_one_engine_serve_alone():
    assert roll(1, 1) == ["D:1 P:0 d:0 p:0", "D:1 P:0 d:0 p:1", "D:0 P:0 d:0 p:1", "D:0 P:0 d:1 p:1"]


def test_a_lone_prefill_is_replaced_only_once_a_new_decode_is_ready_to_pair_with():
    assert roll(1, 2)[:3] == ["D:1 P:1 d:0 p:0", "D:1 P:1 d:1 p:0", "D:0 P:0 d:1 p:0"]


def test_a_surge_starts_the_new_pair_first():
    assert roll(1, 1, surge=1, unavailable=0) == ["D:1 P:1 d:1 p:1", "D:0 P:0 d:1 p:1"]


def test_an_edit_to_one_role_leaves_the_other_alone():
    assert roll(1, 1, new_key="old", edited=[Role.DECODE]) == ["D:0 P:1 d:0", "D:0 P:1 d:1"]


@pytest.mark.parametrize(("size", "last"), [(2, "D:1 P:1 d:1 p:1"), (1, "D:1 P:0 d:0 p:1")])
def test_a_revision_that_never_gets_ready_leaves_the_old_one_serving(size, last):
    assert roll(size, size, works=False)[-1] == last


@pytest.mark.parametrize(("given", "limits"), [((1, 0), (1, 0)), (("25%", "25%"), (2, 1)), ((0, "10%"), (0, 1))])
def test_percentages_round_so_that_a_rollout_can_move(given, limits):
    assert resolve_limits(5, *given) == limits


def test_the_last_old_engine_waits_for_a_new_pair_if_old_and_new_cannot_pair():
    """Both tensor sizes change, which keeps the pairing key. The new decode engine is ready first."""
    ready = {"P": True, "D": True, "p": False, "d": True}
    sets = [EngineSet(Role.PREFILL if name in "Pp" else Role.DECODE, name, "key", (ready[name],)) for name in ready]
    goals = {role: Goal(role[0], "key", 1, max_surge=1, max_unavailable=0) for role in Role}
    assert counts(next_step(sets, goals)) == "D:0 P:1 d:1 p:1"
    assert counts(next_step(sets, goals, lambda *pair: pair == ("P", "d"))) == "D:1 P:1 d:1 p:1"


def engines(revision, pattern, **fields):
    """In the pattern, R is ready, u is not, and p has no node."""
    role = Role.PREFILL if revision in "Pp" else Role.DECODE
    unplaced = frozenset(n for n, letter in enumerate(pattern) if letter == "p")
    key = "old" if revision.isupper() else "new"
    return EngineSet(role, revision, key, tuple(letter == "R" for letter in pattern), unplaced=unplaced, **fields)


def new_goals(prefill, decode, **fields):
    return {Role.PREFILL: Goal("p", "new", prefill, **fields), Role.DECODE: Goal("d", "new", decode, **fields)}


def test_the_only_ready_engine_stays_though_it_has_the_highest_ordinal():
    old = next_step([engines("P", "RRRR"), engines("D", "uuuR")], new_goals(4, 4))[1]
    assert (old.start, old.ready) == (1, (False, False, True))


def test_a_stuck_rollout_keeps_old_engines_that_have_all_stopped_being_ready():
    stuck = [engines("P", "uuu"), engines("D", "upp"), *(engines(each, "u", has_served=False) for each in "pd")]
    assert counts(next_step(stuck, new_goals(4, 4))) == "D:3 P:3 d:1 p:1"


def test_a_revision_that_never_served_goes_at_once():
    broken = [engines(each, "uuuu", has_served=False) for each in "PD"]
    assert counts(next_step(broken, new_goals(4, 4))) == "D:0 P:0 d:0 p:0"


def test_no_engine_makes_way_for_a_revision_that_fits_no_node_and_one_pod_asks_for_one():
    assert counts(next_step([engines("P", "RR"), engines("D", "RR")], new_goals(2, 2, fits=False))) == "D:2 P:2 d:1 p:1"


def test_a_pod_with_no_node_between_ready_ones_does_not_block_its_replacement():
    assert counts(next_step([engines("D", "RpR")], new_goals(0, 3))) == "D:3 d:1 p:0"
