"""The planner, for any counts, limits and edits midway. At any step a pod may start, stop, or meet a fault."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_connector.contract import Role
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.plan.engine_sets import EngineSet, Goal
from kvpush_operator.plan.rollout import next_step

limits = st.one_of(st.integers(0, 3), st.sampled_from(["0%", "25%", "50%", "100%"]))


@st.composite
def goals(draw):
    key, surge, unavailable = draw(st.sampled_from("abc")), draw(limits), draw(limits)
    sizes = {role: draw(st.integers(0, 5)) for role in Role}
    return {
        role: Goal(key + draw(st.sampled_from("12")), key, size, *resolve_limits(size, surge, unavailable))
        for role, size in sizes.items()
    }


def ready(sets, role=None):
    return sum(sum(engine_set.ready) for engine_set in sets if role in (None, engine_set.role))


def pods(sets, role):
    """Those that wait for a node hold no GPU."""
    return sum(each.engines - len(each.unplaced) for each in sets if each.role is role)


def without_stopped_pods_that_had_no_node(engine_set):
    """Those go at once, since no kubelet has to stop them."""
    kept = engine_set.unplaced & set(range(engine_set.start, engine_set.start + engine_set.replicas))
    return replace(engine_set, unplaced=kept, stopping=engine_set.stopping - len(engine_set.unplaced - kept))


def can_always_serve(goal):
    return sum(each.desired + each.max_surge for each in goal.values() if each.desired) >= 2


def shape(sets):
    return [(each.revision, each.start, each.replicas) for each in sets]


def checked_step(before, goal):
    after = next_step(before, goal)
    assert shape(next_step(after, goal)) == shape(after)
    after = list(map(without_stopped_pods_that_had_no_node, after))
    for role, own in goal.items():
        asks_for_a_node = not own.fits  # that pod never gets one
        assert pods(after, role) - asks_for_a_node <= max(pods(before, role), own.desired + own.max_surge)
        assert ready(after, role) >= min(ready(before, role), own.desired - own.max_unavailable)
    assert ready(after) or not ready(before) or not can_always_serve(goal)
    after = [each for each in after if each.engines]
    return after if after == before else checked_step(after, goal)  # a pod that has gone makes room


def with_pod(engine_set, place, is_ready, is_placed=True):
    states, ordinal = list(engine_set.ready), {engine_set.start + place}
    states[place] = is_ready
    unplaced = engine_set.unplaced - ordinal if is_placed else engine_set.unplaced | ordinal
    return replace(engine_set, ready=tuple(states), unplaced=unplaced, has_served=engine_set.has_served or is_ready)


def changes(sets, broken):
    """Every way in which one pod can start or stop. `broken` has the roles and revisions that never start."""
    for at, each in enumerate(sets):
        options = [replace(each, stopping=each.stopping - 1)] * bool(each.stopping)
        if (each.role, each.revision) not in broken:
            options += [with_pod(each, place, True) for place, is_ready in enumerate(each.ready) if not is_ready]
        yield from ([*sets[:at], option, *sets[at + 1 :]] for option in options)


def after_a_fault(sets, chance):
    """A blip takes one pod's readiness, an eviction its node too, and a lost node does that to many pods at once."""
    share, is_placed = chance.choice([(0.15, True), (0.15, False), (0.5, False), (1, True)])
    hit = []
    for each in sets:
        for place in range(each.replicas):
            if chance.random() < share:
                each = with_pod(each, place, False, is_placed and each.start + place not in each.unplaced)
        hit.append(each)
    return hit


def run(sets, goal, chance, most_changes, broken=(), faults=0.0):
    sets = checked_step(sets, goal)
    for _ in range(most_changes):
        if chance.random() < faults:
            sets = checked_step(after_a_fault(sets, chance), goal)
        elif options := list(changes(sets, broken)):
            sets = checked_step(chance.choice(options), goal)
        elif not faults:
            break
    return sets


def settled(goal):
    return [EngineSet(role, own.revision, own.key, (True,) * own.desired) for role, own in goal.items() if own.desired]


def summary(sets):
    return {(each.role, each.revision, each.ready, each.stopping) for each in sets}


def broken_version(goal, roles, **fields):
    edited = {role: replace(own, revision="broken", key="broken", **fields) for role, own in goal.items()}
    return edited, [(role, "broken") for role in roles]


chances = st.randoms(use_true_random=True)
some_roles = st.sets(st.sampled_from(list(Role)), min_size=1)


@settings(max_examples=600)
@given(goals(), st.lists(st.tuples(goals(), st.integers(0, 12)), max_size=4), goals(), chances)
def test_it_ends_keeps_its_limits_and_leaves_something_serving(first, midway, last, chance):
    sets = settled(first)
    for goal, most_changes in [*midway, (last, 8)]:
        sets = run(sets, goal, chance, most_changes, faults=0.25)
    assert summary(run(sets, last, chance, 200)) == summary(settled(last))


@settings(max_examples=300)
@given(goals(), some_roles, chances)
def test_a_stuck_rollout_loses_no_old_engine_to_a_fault_and_a_revert_restores_it(goal, roles, chance):
    edited, broken = broken_version(goal, roles if all(own.desired for own in goal.values()) else Role)
    stuck = run(settled(goal), edited, chance, 200, broken)
    assert ready(stuck) or not can_always_serve(goal)
    if all(own.desired >= 2 or (own.desired and own.max_surge) for own in goal.values()):
        assert all(ready(stuck, role) for role in Role)
    healed = run(run(stuck, edited, chance, 20, broken, faults=0.4), edited, chance, 200, broken)
    assert all(ready(healed, role) >= ready(stuck, role) for role in Role)
    assert summary(run(healed, goal, chance, 200, broken)) == summary(settled(goal))


@settings(max_examples=200)
@given(goals(), chances)
def test_a_revision_that_fits_no_node_stops_nothing_whatever_else_happens(goal, chance):
    edited, broken = broken_version(goal, Role, fits=False)
    healed = run(run(settled(goal), edited, chance, 15, broken, faults=0.4), edited, chance, 200, broken)
    assert summary(healed) >= summary(settled(goal))


@settings(max_examples=300)
@given(goals(), some_roles, goals(), chances)
def test_an_edit_replaces_engines_that_once_served_and_will_never_come_back(first, roles, last, chance):
    dying, broken = broken_version(first, roles)
    dead = [replace(each, ready=(each.role not in roles,) * each.replicas) for each in settled(dying)]
    assert summary(run(dead, last, chance, 200, broken)) == summary(settled(last))
