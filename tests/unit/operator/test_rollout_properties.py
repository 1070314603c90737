"""The planner, for any counts, limits and edits midway, with pods that start and stop in any order."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_connector.contract import Role
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.planning.rollout import EngineSet, Goal, next_step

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
    return sum(engine_set.engines for engine_set in sets if engine_set.role is role)


def can_always_serve(goal):
    return sum(each.desired + each.max_surge for each in goal.values() if each.desired) >= 2


def checked_step(before, goal):
    after = next_step(before, goal)
    for role, own in goal.items():
        assert pods(after, role) <= max(pods(before, role), own.desired + own.max_surge)
        # An unready pod that lies below a ready one, or in a revision that is shrinking, hides how many are ready.
        if all(
            all(engine_set.ready) or engine_set.revision == own.revision
            for engine_set in before
            if engine_set.role is role
        ):
            kept = [g.scaled(min(g.replicas, own.desired)) if g.revision == own.revision else g for g in before]
            assert ready(after, role) >= min(ready(kept, role), own.desired - own.max_unavailable)
    assert ready(after) or not ready(before) or not can_always_serve(goal)
    assert [engine_set.replicas for engine_set in next_step(after, goal)] == [
        engine_set.replicas for engine_set in after
    ]
    return [engine_set for engine_set in after if engine_set.engines]


def changes(sets, broken=None):
    """Every way in which one pod can start or stop."""
    for at, engine_set in enumerate(sets):
        options = [replace(engine_set, stopping=engine_set.stopping - 1)] * bool(engine_set.stopping)
        if engine_set.revision != broken:
            unready = [ordinal for ordinal, is_ready in enumerate(engine_set.ready) if not is_ready]
            options += [
                replace(engine_set, ready=(*engine_set.ready[:o], True, *engine_set.ready[o + 1 :])) for o in unready
            ]
        yield from ([*sets[:at], option, *sets[at + 1 :]] for option in options)


def run(sets, goal, chance, most_changes, broken=None):
    sets = checked_step(sets, goal)
    for _ in range(most_changes):
        if not (options := list(changes(sets, broken))):
            break
        sets = checked_step(chance.choice(options), goal)
    return sets


def settled(goal):
    return [EngineSet(role, own.revision, own.key, (True,) * own.desired) for role, own in goal.items() if own.desired]


@settings(max_examples=1000)
@given(goals(), st.lists(st.tuples(goals(), st.integers(0, 12)), max_size=4), goals(), st.randoms(use_true_random=True))
def test_it_ends_keeps_its_limits_and_leaves_something_serving(first, midway, last, chance):
    sets = settled(first)
    for goal, most_changes in midway:
        sets = run(sets, goal, chance, most_changes)
    assert set(run(sets, last, chance, 200)) == set(settled(last))


@settings(max_examples=300)
@given(goals(), st.randoms(use_true_random=True))
def test_a_revision_that_never_starts_leaves_the_old_one_serving_and_a_revert_restores_it(goal, chance):
    broken = {role: replace(own, revision="broken", key="broken") for role, own in goal.items()}
    stuck = run(settled(goal), broken, chance, 200, broken="broken")
    assert ready(stuck) or not can_always_serve(goal)
    if all(own.desired >= 2 or (own.desired and own.max_surge) for own in goal.values()):
        assert all(ready(stuck, role) for role in Role)
    assert set(run(stuck, goal, chance, 200, broken="broken")) == set(settled(goal))
