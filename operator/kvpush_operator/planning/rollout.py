"""Moves replicas from old revisions to the current one, one step at a time, from observed counts alone.

Each step shrinks old revisions, then grows the current one:

1. An old engine that is not ready goes at once. So does any beyond `desired`, unless it is the last ready one of all.
2. A ready one goes if its role keeps `desired - max_unavailable` ready engines, unless it is the last ready engine of
   all, or it completes the last pair: two engines with one pairing key, whose caches fit each other.
3. That last pair is broken only when a role cannot otherwise start its first new engine, and then as late as possible.
   With one engine a role and no surge, prefill goes first, while decode serves alone.
4. The current revision grows into the room that is left: `desired + max_surge`, less every old pod that still exists.

A StatefulSet can drop only its last pod. An unready old engine below a ready one therefore does not count against
`max_unavailable`: it could block its own replacement for ever.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvpush_connector.contract import Role


@dataclass(frozen=True)
class Group:
    """The engines of one role at one revision: a StatefulSet."""

    role: Role
    revision: str
    key: str
    ready: tuple[bool, ...] = ()  # one for each replica, by ordinal
    stopping: int = 0  # pods beyond the replicas, which still hold their GPUs

    @property
    def replicas(self) -> int:
        return len(self.ready)

    @property
    def pods(self) -> int:
        return self.replicas + self.stopping

    def scaled(self, replicas: int) -> "Group":
        ready = (self.ready + (False,) * replicas)[:replicas]
        return replace(self, ready=ready, stopping=max(0, self.pods - replicas))


@dataclass(frozen=True)
class Goal:
    revision: str
    key: str
    desired: int
    max_surge: int = 0
    max_unavailable: int = 1


def resolve_limits(desired: int, max_surge: int | str, max_unavailable: int | str) -> tuple[int, int]:
    """Percentages round as a Deployment's do, and never to a rollout that cannot move."""
    surge = max_surge if isinstance(max_surge, int) else math.ceil(desired * int(max_surge[:-1]) / 100)
    unavailable = max_unavailable if isinstance(max_unavailable, int) else desired * int(max_unavailable[:-1]) // 100
    return surge, unavailable if surge or unavailable else 1


Conflict = Callable[[str, str], object]  # whether a prefill revision's engines cannot pair with a decode revision's


def has_pair(groups: Iterable[Group], conflict: Conflict) -> bool:
    serving = [group for group in groups if any(group.ready)]
    prefills, decodes = ([group for group in serving if group.role is role] for role in (Role.PREFILL, Role.DECODE))
    return any(p.key == d.key and not conflict(p.revision, d.revision) for p in prefills for d in decodes)


def next_step(groups: Sequence[Group], goals: Mapping[Role, Goal], conflict: Conflict = lambda *_: None) -> list[Group]:
    """The groups as they should be now. `groups` comes oldest first; a missing current group is added."""
    step = _Step(groups, goals, conflict)
    while step.shrink_one():
        pass
    for role in Role:
        step.grow(role)
    return list(step.groups.values())


class _Step:
    def __init__(self, groups: Sequence[Group], goals: Mapping[Role, Goal], conflict: Conflict) -> None:
        self.goals, self.conflict = goals, conflict
        self.groups = {(group.role, group.revision): group for group in groups}
        for role, goal in goals.items():
            self.groups.setdefault((role, goal.revision), Group(role, goal.revision, goal.key))

    def shrink_one(self) -> bool:
        for group in map(self._current, Role):
            if group.replicas > self.goals[group.role].desired and not (group.ready[-1] and self._must_keep_the_last()):
                self._scale(group, group.replicas - 1)
                return True
        old = [group for role in Role for group in self._old(role) if group.replicas]
        # Engines that have no peer serve least, so they go first.
        for group in sorted(old, key=lambda group: (group.ready[-1], group.key in self._paired_keys())):
            if not group.ready[-1] or self._can_spare_one_of(group):
                self._scale(group, group.replicas - 1)
                return True
        return False

    def grow(self, role: Role) -> None:
        goal, current = self.goals[role], self._current(role)
        room = goal.desired + goal.max_surge - sum(group.pods for group in self._old(role))
        self._scale(current, max(current.replicas, min(goal.desired, room)))

    def _can_spare_one_of(self, group: Group) -> bool:
        goal = self.goals[group.role]
        available = sum(self._current(group.role).ready) + sum(old.replicas for old in self._old(group.role))
        if available - 1 < goal.desired - goal.max_unavailable:
            return False
        if self._must_keep_the_last():
            return False
        splitting = all(goal.desired for goal in self.goals.values())
        without_it = (each.scaled(each.replicas - 1) if each is group else each for each in self.groups.values())
        if splitting and has_pair(self.groups.values(), self.conflict) and not has_pair(without_it, self.conflict):
            return self._may_break_the_last_pair(group.role, group.key)
        return True

    def _must_keep_the_last(self) -> bool:
        """One engine is ready. But with nothing desired, or a single engine and no surge, there has to be a gap."""
        room = sum(goal.desired + goal.max_surge for goal in self.goals.values() if goal.desired)
        return room > 1 and sum(sum(group.ready) for group in self.groups.values()) == 1

    def _may_break_the_last_pair(self, role: Role, key: str) -> bool:
        other = Role.DECODE if role is Role.PREFILL else Role.PREFILL
        if not self._is_stuck(role):
            return False
        if self._ready(other, self.goals[other].key):
            return True
        return role is Role.PREFILL and self._is_stuck(other) and self._ready(other, key) == 1

    def _is_stuck(self, role: Role) -> bool:
        """It has no current engine, and no room for one even once the pods that are stopping have gone."""
        goal, old = self.goals[role], self._old(role)
        no_room = sum(group.replicas for group in old) >= goal.desired + goal.max_surge
        return no_room and not self._current(role).replicas

    def _current(self, role: Role) -> Group:
        return self.groups[role, self.goals[role].revision]

    def _old(self, role: Role) -> list[Group]:
        return [g for g in self.groups.values() if g.role is role and g.revision != self.goals[role].revision]

    def _ready(self, role: Role, key: str) -> int:
        return sum(sum(group.ready) for group in self.groups.values() if (group.role, group.key) == (role, key))

    def _paired_keys(self) -> set[str]:
        return {group.key for group in self.groups.values() if all(self._ready(role, group.key) for role in Role)}

    def _scale(self, group: Group, replicas: int) -> None:
        self.groups[group.role, group.revision] = group.scaled(replicas)
