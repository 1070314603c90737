"""Plans one step of a rollout: how many replicas each StatefulSet should have now.

Each role has one StatefulSet for each revision, here called an engine set. A rollout moves replicas from the old sets
to the current one. The planner keeps no state. It looks at what is ready, returns the next counts, and is called again
when a pod changes, so an operator that restarts carries on where the last one stopped.

A step first shrinks the sets, one engine at a time, and then grows the current one:

1. An old engine that is not ready is stopped at once. So is a current one beyond `desired`, unless it is the only ready
   engine of the resource.
2. A ready old engine is stopped if its role still has `desired - max_unavailable` engines available afterwards. It is
   kept if it is the only ready engine of the resource, or if it is half of the last pair. A pair is a prefill engine
   and a decode engine that share a pairing key, and whose caches fit each other.
3. The last pair is broken only when a role has no other room for its first new engine, and then as late as possible.
   For example, with one engine for each role and no surge, prefill is replaced first, while decode serves alone.
4. The current set grows into the room that is left: `desired + max_surge`, less every old engine that still exists.

A StatefulSet can drop only its highest ordinal. So an unready old engine with a ready one above it still counts as
available in rule 2. Otherwise it could block its own replacement for ever.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvpush_connector.contract import Role
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.api.spec import Spec
from kvpush_operator.revisions import pairing_key, revision

# Takes a prefill revision and a decode revision. The result is true if their engines cannot pair.
Conflict = Callable[[str, str], object]


@dataclass(frozen=True)
class EngineSet:
    """The engines of one role at one revision, which one StatefulSet runs."""

    role: Role
    revision: str
    key: str  # the pairing key
    ready: tuple[bool, ...] = ()  # one for each replica, by ordinal
    stopping: int = 0  # engines beyond the replicas, which still hold their GPUs

    @property
    def replicas(self) -> int:
        return len(self.ready)

    @property
    def engines(self) -> int:
        """How many hold GPUs, or are about to."""
        return self.replicas + self.stopping

    def scaled(self, replicas: int) -> "EngineSet":
        ready = (self.ready + (False,) * replicas)[:replicas]
        return replace(self, ready=ready, stopping=max(0, self.engines - replicas))


@dataclass(frozen=True)
class Goal:
    """What the spec asks of one role."""

    revision: str
    key: str
    desired: int
    max_surge: int = 0
    max_unavailable: int = 1


def rollout_goals(spec: Spec) -> dict[Role, Goal]:
    def goal(role: Role) -> Goal:
        limits = resolve_limits(spec.desired(role), spec.rollout.max_surge, spec.rollout.max_unavailable)
        return Goal(revision(spec, role), pairing_key(spec), spec.desired(role), *limits)

    return {role: goal(role) for role in Role}


def has_pair(sets: Iterable[EngineSet], conflict: Conflict) -> bool:
    """Whether some ready prefill engine can pair with some ready decode engine."""
    serving = [each for each in sets if any(each.ready)]
    prefills, decodes = ([each for each in serving if each.role is role] for role in (Role.PREFILL, Role.DECODE))
    return any(p.key == d.key and not conflict(p.revision, d.revision) for p in prefills for d in decodes)


def next_step(
    sets: Sequence[EngineSet], goals: Mapping[Role, Goal], conflict: Conflict = lambda *_: None
) -> list[EngineSet]:
    """Takes the sets as they are, oldest first, and returns them as they should be. A missing current set is added."""
    step = _Step(sets, goals, conflict)
    while step.shrink_one():
        pass
    for role in Role:
        step.grow(role)
    return list(step.sets.values())


class _Step:
    def __init__(self, sets: Sequence[EngineSet], goals: Mapping[Role, Goal], conflict: Conflict) -> None:
        self.goals, self.conflict = goals, conflict
        self.sets = {(each.role, each.revision): each for each in sets}
        for role, goal in goals.items():
            self.sets.setdefault((role, goal.revision), EngineSet(role, goal.revision, goal.key))

    def shrink_one(self) -> bool:
        """Stops one engine if rule 1, 2 or 3 allows it, and returns whether it did."""
        for current in map(self._current, Role):
            is_needed = current.replicas and current.ready[-1] and self._must_keep_the_last()
            if current.replicas > self.goals[current.role].desired and not is_needed:
                self._scale(current, current.replicas - 1)
                return True
        old_sets = [old for role in Role for old in self._old(role) if old.replicas]
        # Unready engines go first. Then come those that have no peer, since they serve least.
        for old in sorted(old_sets, key=lambda old: (old.ready[-1], old.key in self._paired_keys())):
            if not old.ready[-1] or self._can_spare_one_of(old):
                self._scale(old, old.replicas - 1)
                return True
        return False

    def grow(self, role: Role) -> None:
        """Applies rule 4."""
        goal, current = self.goals[role], self._current(role)
        room = goal.desired + goal.max_surge - sum(old.engines for old in self._old(role))
        self._scale(current, max(current.replicas, min(goal.desired, room)))

    def _can_spare_one_of(self, old: EngineSet) -> bool:
        """Applies rule 2 to the last engine of an old set."""
        goal = self.goals[old.role]
        available = sum(self._current(old.role).ready) + sum(each.replicas for each in self._old(old.role))
        if available - 1 < goal.desired - goal.max_unavailable:
            return False
        if self._must_keep_the_last():
            return False
        wants_pairs = all(goal.desired for goal in self.goals.values())
        without_it = (each.scaled(each.replicas - 1) if each is old else each for each in self.sets.values())
        if wants_pairs and has_pair(self.sets.values(), self.conflict) and not has_pair(without_it, self.conflict):
            return self._may_break_the_last_pair(old.role, old.key)
        return True

    def _must_keep_the_last(self) -> bool:
        """Whether only one engine is ready, and has to stay.

        It may go if the spec asks for no engine, or for a single one with no surge, since a gap is then unavoidable.
        """
        room = sum(goal.desired + goal.max_surge for goal in self.goals.values() if goal.desired)
        return room > 1 and sum(sum(each.ready) for each in self.sets.values()) == 1

    def _may_break_the_last_pair(self, role: Role, key: str) -> bool:
        """Applies rule 3. The role must be out of room, and either its next peer is ready or both roles are stuck."""
        other = Role.DECODE if role is Role.PREFILL else Role.PREFILL
        if not self._is_out_of_room(role):
            return False
        if self._ready(other, self.goals[other].key):
            return True
        return role is Role.PREFILL and self._is_out_of_room(other) and self._ready(other, key) == 1

    def _is_out_of_room(self, role: Role) -> bool:
        """Whether the role has no current engine, and no room for one even once its stopping engines have gone."""
        goal = self.goals[role]
        no_room = sum(old.replicas for old in self._old(role)) >= goal.desired + goal.max_surge
        return no_room and not self._current(role).replicas

    def _current(self, role: Role) -> EngineSet:
        return self.sets[role, self.goals[role].revision]

    def _old(self, role: Role) -> list[EngineSet]:
        return [each for each in self.sets.values() if each.role is role and each.revision != self.goals[role].revision]

    def _ready(self, role: Role, key: str) -> int:
        return sum(sum(each.ready) for each in self.sets.values() if (each.role, each.key) == (role, key))

    def _paired_keys(self) -> set[str]:
        return {each.key for each in self.sets.values() if all(self._ready(role, each.key) for role in Role)}

    def _scale(self, engine_set: EngineSet, replicas: int) -> None:
        self.sets[engine_set.role, engine_set.revision] = engine_set.scaled(replicas)
