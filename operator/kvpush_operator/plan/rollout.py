"""Plans one step of a rollout: which replicas each StatefulSet should have now.

Each role has one StatefulSet for each revision, here called an engine set. A rollout moves replicas from the old sets
to the current one. The planner keeps no state. It looks at what is ready, returns the next counts, and is called again
when a pod changes, so an operator that restarts carries on where the last one stopped.

A step first shrinks the sets, one engine at a time, and then grows the current one:

1. A ready engine is stopped only if its role still has `desired - max_unavailable` ready engines afterwards, and if it
   is not the only ready engine of the resource. This holds for a scale-down too.
2. An old revision that has never served is stopped at once.
3. An old engine that is not ready may come back, so it has the same protection as if it were ready. That ends when
   both roles have new engines and all of those are ready, since the rollout is then known to work.
4. The last pair is kept. A pair is a prefill engine and a decode engine that share a pairing key, and whose caches fit
   each other. It is broken only when a role has no other room for its first new engine, and then as late as possible.
   For example, with one engine for each role and no surge, prefill is replaced first, while decode serves alone.
5. While a new revision fits no node, no old engine makes way for it. One new pod is made all the same, so that the
   scheduler says why, and an autoscaler can launch a node for it.
6. The current set grows into the room that is left: `desired + max_surge`, less every old engine that still exists.
   An old pod that is trapped between ready ones, and has no node, does not count, or it would block its replacement.
7. While the revision is on trial, it has only so many engines, and the old ones stay. If the role is scaled up
   meanwhile, the last good revision grows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvpush_connector.contract import Role
from kvpush_operator.plan.engine_sets import Conflict, EngineSet, Goal, has_pair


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
            self.sets.setdefault((role, goal.revision), EngineSet(role, goal.revision, goal.key, has_served=False))

    def shrink_one(self) -> bool:
        """Stops one engine if the rules allow it, and returns whether it did."""
        surplus = [each for each in map(self._current, Role) if each.replicas > self.goals[each.role].desired]
        old_sets = [old for role in Role for old in self._old(role) if old.replicas]
        # Unready engines go first. Then come those that have no peer, since they serve least.
        old_sets.sort(key=lambda old: (old.has_served, old.loses_a_ready_engine_next, old.key in self._paired_keys()))
        for each in (*surplus, *old_sets):
            is_spare = not each.loses_a_ready_engine_next or self._can_spare_a_ready_engine(each.role)
            if is_spare and (each in surplus or self._may_replace_one_of(each)):
                self.sets[each.role, each.revision] = each.without_one()
                return True
        return False

    def grow(self, role: Role) -> None:
        """Applies rules 5 to 7."""
        goal, current, old_sets = self.goals[role], self._current(role), self._old(role)
        room = goal.desired + goal.max_surge - sum(old.engines for old in old_sets)
        with_trapped = min(room + sum(old.trapped for old in old_sets), sum(current.ready) + 1)
        replicas = max(room, with_trapped, 0 if goal.fits else 1)
        most = goal.desired if goal.most_updated is None else min(goal.desired, goal.most_updated)
        current = self.sets[role, goal.revision] = current.grown_to(min(most, replicas))
        if fallback := self.sets.get((role, goal.fallback or "")):
            others = sum(each.engines for each in (current, *old_sets) if each is not fallback)
            replicas = min(goal.least_old, goal.desired - most, goal.desired + goal.max_surge - others)
            self.sets[role, fallback.revision] = fallback.grown_to(replicas)

    def _may_replace_one_of(self, old: EngineSet) -> bool:
        """Applies rules 2 to 5, and 7, to the engine that an old set would lose next."""
        if not old.has_served:
            return True
        if sum(each.replicas for each in self._old(old.role) if each.has_served) <= self.goals[old.role].least_old:
            return False
        is_ready = old.loses_a_ready_engine_next
        if not all(goal.fits for goal in self.goals.values()):
            if sum(each.replicas for each in self._old(old.role)) <= self.goals[old.role].desired:
                return False
        elif self._is_known_to_work():
            return not is_ready or self._may_lose_pairs_of(old, is_ready)
        hoped = self._with_old_engines_back()
        return (
            hoped._can_spare_a_ready_engine(old.role)
            and hoped._may_lose_pairs_of(hoped.sets[old.role, old.revision], is_ready)
            and (not is_ready or self._may_lose_pairs_of(old, is_ready))
        )

    def _is_known_to_work(self) -> bool:
        wanted = (self._current(role) for role, goal in self.goals.items() if goal.desired)
        return all(current.replicas and all(current.ready) for current in wanted)

    def _with_old_engines_back(self) -> "_Step":
        """Returns this step as it would be if every old engine that may come back had done so."""
        back = [replace(old, ready=(old.has_served,) * old.replicas) for role in Role for old in self._old(role)]
        return _Step([*back, *map(self._current, Role)], self.goals, self.conflict)

    def _can_spare_a_ready_engine(self, role: Role) -> bool:
        """Applies rule 1. The last engine may go if the spec asks for none, or for a single one with no surge."""
        if sum(sum(each.ready) for each in self.sets.values() if each.role is role) <= self.goals[role].least_ready:
            return False
        room = sum(goal.desired + goal.max_surge for goal in self.goals.values() if goal.desired)
        return room <= 1 or sum(sum(each.ready) for each in self.sets.values()) > 1

    def _may_lose_pairs_of(self, old: EngineSet, is_ready: bool) -> bool:
        """Applies rule 4. To break the last pair, either the next peer is ready or both roles are out of room."""
        wants_pairs = all(goal.desired for goal in self.goals.values())
        without_it = (each.without_one() if each is old else each for each in self.sets.values())
        if not wants_pairs or not has_pair(self.sets.values(), self.conflict) or has_pair(without_it, self.conflict):
            return True
        other = Role.DECODE if old.role is Role.PREFILL else Role.PREFILL
        if not self._is_out_of_room(old.role):
            return False
        if self._ready(other, self.goals[other].key):
            return True
        goes_first = old.role is Role.PREFILL or not is_ready
        return goes_first and self._is_out_of_room(other) and self._ready(other, old.key) == 1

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
