"""The planner, for any counts, limits and edits midway, with pods that start and stop in any order."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_connector.contract import Role
from kvpush_operator.planning.rollout import Goal, Group, next_step, resolve_limits

limits = st.one_of(st.integers(0, 3), st.sampled_from(["0%", "25%", "50%", "100%"]))


@st.composite
def goals(draw):
    key, surge, unavailable = draw(st.sampled_from("abc")), draw(limits), draw(limits)
    sizes = {role: draw(st.integers(0, 5)) for role in Role}
    return {
        role: Goal(key + draw(st.sampled_from("12")), key, size, *resolve_limits(size, surge, unavailable))
        for role, size in sizes.items()
    }


def ready(groups, role=None):
    return sum(sum(group.ready) for group in groups if role in (None, group.role))


def pods(groups, role):
    return sum(group.pods for group in groups if group.role is role)


def can_always_serve(goal):
    return sum(each.desired + each.max_surge for each in goal.values() if each.desired) >= 2


def checked_step(before, goal):
    after = next_step(before, goal)
    for role, own in goal.items():
        assert pods(after, role) <= max(pods(before, role), own.desired + own.max_surge)
        # An unready pod that lies below a ready one, or in a revision that is shrinking, hides how many are ready.
        if all(all(group.ready) or group.revision == own.revision for group in before if group.role is role):
            kept = [g.scaled(min(g.replicas, own.desired)) if g.revision == own.revision else g for g in before]
            assert ready(after, role) >= min(ready(kept, role), own.desired - own.max_unavailable)
    assert ready(after) or not ready(before) or not can_always_serve(goal)
    assert [group.replicas for group in next_step(after, goal)] == [group.replicas for group in after]
    return [group for group in after if group.pods]


def changes(groups, broken=None):
    """Every way in which one pod can start or stop."""
    for at, group in enumerate(groups):
        options = [replace(group, stopping=group.stopping - 1)] * bool(group.stopping)
        if group.revision != broken:
            unready = [ordinal for ordinal, is_ready in enumerate(group.ready) if not is_ready]
            options += [replace(group, ready=(*group.ready[:o], True, *group.ready[o + 1 :])) for o in unready]
        yield from ([*groups[:at], option, *groups[at + 1 :]] for option in options)


def run(groups, goal, chance, most_changes, broken=None):
    groups = checked_step(groups, goal)
    for _ in range(most_changes):
        if not (options := list(changes(groups, broken))):
            break
        groups = checked_step(chance.choice(options), goal)
    return groups


def settled(goal):
    return [Group(role, own.revision, own.key, (True,) * own.desired) for role, own in goal.items() if own.desired]


@settings(max_examples=1000)
@given(goals(), st.lists(st.tuples(goals(), st.integers(0, 12)), max_size=4), goals(), st.randoms(use_true_random=True))
def test_it_ends_keeps_its_limits_and_leaves_something_serving(first, midway, last, chance):
    groups = settled(first)
    for goal, most_changes in midway:
        groups = run(groups, goal, chance, most_changes)
    assert set(run(groups, last, chance, 200)) == set(settled(last))


@settings(max_examples=300)
@given(goals(), st.randoms(use_true_random=True))
def test_a_revision_that_never_starts_leaves_the_old_one_serving_and_a_revert_restores_it(goal, chance):
    broken = {role: replace(own, revision="broken", key="broken") for role, own in goal.items()}
    stuck = run(settled(goal), broken, chance, 200, broken="broken")
    assert ready(stuck) or not can_always_serve(goal)
    if all(own.desired >= 2 or (own.desired and own.max_surge) for own in goal.values()):
        assert all(ready(stuck, role) for role in Role)
    assert set(run(stuck, goal, chance, 200, broken="broken")) == set(settled(goal))
