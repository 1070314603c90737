"""The engines of one role at one revision, and what the spec asks of a role. Rollouts and budgets count in these."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from kvpush_connector.contract import Role
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.api.spec import Spec
from kvpush_operator.revisions import pairing_key, revision

# Takes a prefill revision and a decode revision. The result is true if their engines cannot pair.
Conflict = Callable[[str, str], object]


@dataclass(frozen=True)
class EngineSet:
    """The engines of one role at one revision, which one StatefulSet runs.

    Everything here counts engines, whatever their pods. An ordinal is an engine's number in the set.
    """

    role: Role
    revision: str
    key: str  # the pairing key
    ready: tuple[bool, ...] = ()  # one for each replica, by ordinal
    stopping: int = 0  # engines beyond the replicas, which still hold their GPUs
    start: int = 0  # the first replica's ordinal
    has_served: bool = True  # one of its engines has been ready, so an unready one may come back
    unplaced: frozenset[int] = frozenset()  # the ordinals of the replicas that lack some node

    @property
    def replicas(self) -> int:
        return len(self.ready)

    @property
    def engines(self) -> int:
        """How many hold GPUs, or are about to."""
        return self.replicas + self.stopping

    @property
    def loses_a_ready_engine_next(self) -> bool:
        """A StatefulSet can drop only its first or its last ordinal. This is true if both of those are ready."""
        return self.ready[0] and self.ready[-1]

    @property
    def trapped(self) -> int:
        """How many replicas have no node, and cannot be dropped because they lie between ready ones."""
        ready = [self.start + place for place, is_ready in enumerate(self.ready) if is_ready]
        return sum(ready[0] < ordinal < ready[-1] for ordinal in self.unplaced) if ready else 0

    def without_one(self) -> "EngineSet":
        """Drops the last replica, or the first if that saves a ready engine."""
        drops_first = self.ready[-1] and not self.ready[0]
        ready = self.ready[1:] if drops_first else self.ready[:-1]
        return replace(self, ready=ready, start=self.start + drops_first, stopping=self.stopping + 1)

    def grown_to(self, replicas: int) -> "EngineSet":
        added = max(0, replicas - self.replicas)
        return replace(self, ready=self.ready + (False,) * added, stopping=max(0, self.stopping - added))


@dataclass(frozen=True)
class Goal:
    """What the spec asks of one role."""

    revision: str
    key: str
    desired: int
    max_surge: int = 0
    max_unavailable: int = 1
    fits: bool = True  # false if no node could take an engine of this revision, even with the old engines gone
    # While the revision is on trial, or paused. See `trial`.
    most_updated: int | None = None
    least_old: int = 0
    fallback: str | None = None  # the old revision that gets any further engines

    @property
    def least_ready(self) -> int:
        return self.desired - self.max_unavailable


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
