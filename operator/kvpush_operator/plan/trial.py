"""Says how far the spec's revision may go, by the checks that it has passed. `review` judges those.

1. **Preflight**: pods with no GPU try its image, flags and weights. No engine is stopped.
2. **Answers**: its first engine is held against the last good revision's. Each role has one new engine at most, and
   that gets no user's request while another engine can serve.
3. **Handoff**: its first pair passes a short `verify`. Until then, no KV reaches or leaves its engines.
4. **Canary**: it gets its share of the engines and of the new sessions, and is compared with the old.
5. It is *good*, and replaces the other engines. **Crashes** can fail it until it has.

A revision that fails is *held back*: the last good one runs in its place, as if the spec asked for that. Only a failed
handoff is tolerated, where there is nothing better to go back to. That revision then serves unsplit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_operator.api.rollout import Check, Revision
from kvpush_operator.api.spec import Spec
from kvpush_operator.engines import Engine
from kvpush_operator.manifests.mistakes import hides_logprobs
from kvpush_operator.plan.engine_sets import EngineSet, Goal, rollout_goals
from kvpush_operator.plan.findings import WRONG_ANSWERS
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import Problem, find_problems
from kvpush_operator.plan.revision_history import last_good, restored, spec_of, with_latest


@dataclass(frozen=True)
class Trial:
    asked: Spec
    observed: Observed

    @cached_property
    def revisions(self) -> list[Revision]:
        return with_latest(self.asked, self.observed)

    @property
    def latest(self) -> Revision:
        return self.revisions[-1]

    @cached_property
    def fallback(self) -> Revision | None:
        """The revision to go back to, for as long as the latest can fail."""
        return None if self.latest.is_complete else last_good(self.revisions[:-1])

    @cached_property
    def fallback_spec(self) -> Spec | None:
        return spec_of(self.fallback) if self.fallback else None

    @property
    def is_held_back(self) -> bool:
        if (failure := self.latest.failure) is None:
            return False
        return failure.check is not Check.HANDOFF or bool(self.fallback and Check.HANDOFF in self.fallback.passed)

    @property
    def running(self) -> Revision:
        return self.fallback if self.is_held_back and self.fallback else self.latest

    @cached_property
    def spec(self) -> Spec:
        """The spec as it should run."""
        return self.asked if self.running is self.latest else restored(self.asked, self.running)

    @cached_property
    def changed_roles(self) -> list[Role]:
        return [role for role in Role if not self.fallback or self.fallback.of(role) != self.latest.of(role)]

    @cached_property
    def skipped(self) -> set[Check]:
        cannot_run = {Check.ANSWERS, Check.HANDOFF} if hides_logprobs(self.asked) else set()
        return {*map(Check, self.asked.rollout.skip_checks), *cannot_run}

    @cached_property
    def pending(self) -> list[Check]:
        """The checks that the latest revision has yet to pass, in order."""
        latest, rollout, wanted = self.latest, self.asked.rollout, [self.asked.desired(role) for role in Role]
        is_compared = bool(self.fallback and any(map(self.asked.desired, self.changed_roles))) and not latest.is_good
        applies = {
            Check.PREFLIGHT: bool(self.fallback or self.older_sets) and not latest.is_good,
            Check.ANSWERS: is_compared,
            Check.HANDOFF: all(wanted) and not latest.failure,
            Check.CANARY: bool(is_compared and rollout.canary and self.older_sets and self._old_side_can_serve),
        }
        if self._first_pair_takes_all:
            applies[Check.HANDOFF] = applies.pop(Check.HANDOFF)  # which moves it to the end
        done = (*latest.passed, *self.skipped)
        return [] if self.is_held_back else [each for each, holds in applies.items() if holds and each not in done]

    @property
    def check(self) -> Check | None:
        """The check to run now. A handoff that failed with no wrong answer is tried again, since fabrics get mended."""
        failure = None if self.is_held_back else self.latest.failure
        return next(iter(self.pending), Check.HANDOFF if failure and failure.reason != WRONG_ANSWERS else None)

    @cached_property
    def older_sets(self) -> list[EngineSet]:
        """Those that the latest revision is to replace, and that are worth protecting."""
        older = (each for each in self.observed.engine_sets if each.revision != self.latest.of(each.role))
        kept = (each for each in older if each.replicas or (self.outlasts_sleep and self.keeps(each)))
        return [each for each in kept if each.has_served and not self._is_discarded(each)]

    @property
    def outlasts_sleep(self) -> bool:
        """Whether the fallback's engines come back after a sleep. They do in a pause, and once a canary has begun."""
        return (
            bool(self.fallback and (self.asked.rollout.paused or self.latest.canary_since)) and not self.latest.is_good
        )

    def older_engines(self, role: Role) -> int:
        return sum(each.replicas for each in self.older_sets if each.role is role)

    @cached_property
    def problems(self) -> list[Problem]:
        return find_problems(self.observed)

    def problems_of(self, role: Role, revision: str) -> list[Problem]:
        return [each for each in self.problems if (each.role, each.revision) == (role, revision)]

    def serving(self, revision: Revision, roles: Sequence[Role] = tuple(Role)) -> list[Engine]:
        return [it for it in self.observed.serving_engines if it.role in roles and it.revision == revision.of(it.role)]

    # What the rollout may do.

    def limited(self, goals: Mapping[Role, Goal]) -> dict[Role, Goal]:
        is_frozen = self.asked.rollout.paused or self.is_held_back or self.check is Check.PREFLIGHT
        if self.running is not self.latest or not self.older_sets or not (is_frozen or self.pending):
            return dict(goals)

        def limit(role: Role, goal: Goal) -> Goal:
            sets = [each for each in self.observed.engine_sets if each.role is role]
            updated = sum(each.replicas for each in sets if each.revision == goal.revision)
            most = updated if is_frozen else max(updated, self._engines_on_trial(role))
            least_old = self._least_old(role, goal, most, is_frozen)
            surge = max(goal.max_surge, least_old + most - goal.desired)
            fallback = self.fallback.of(role) if self.fallback else None
            return replace(goal, max_surge=surge, most_updated=most, least_old=least_old, fallback=fallback)

        replaced = {it.role for it in self.observed.engine_sets if it.revision != goals[it.role].revision}
        return {role: limit(role, goal) if role in replaced else goal for role, goal in goals.items()}

    def _least_old(self, role: Role, goal: Goal, most_updated: int, is_frozen: bool) -> int:
        """How many old engines must stay. If the new ones have another size, only the GPUs that they need are freed."""
        by_count, before = min(goal.desired, goal.desired + goal.max_surge - most_updated), self.fallback_spec
        if not (goal.desired and before) or before.role(role).gpus == self.asked.role(role).gpus:
            return by_count
        if is_frozen:
            return self.older_engines(role)
        gpus = max(0, most_updated - goal.max_surge) * self.asked.role(role).gpus
        kept = max(0, min(self.older_engines(role), before.desired(role) - math.ceil(gpus / before.role(role).gpus)))
        # The freed GPUs may be on several nodes, and so fit no new engine.
        are_scattered = any(each.reason == "InsufficientGPUs" for each in self.problems_of(role, goal.revision))
        return min(kept, by_count) if are_scattered else kept

    def as_rollout_sees(self, sets: Sequence[EngineSet]) -> list[EngineSet]:
        """An engine whose answers are in doubt makes no other spare. Those of a discarded revision go at once."""
        do_others_serve = any(any(each.ready) for each in sets if not self._is_discarded(each))

        def seen(each: EngineSet) -> EngineSet:
            unready = replace(each, ready=(False,) * each.replicas)
            if self._is_discarded(each) and do_others_serve:
                return replace(unready, has_served=False)
            return unready if self._is_on_trial(each.role, each.revision) and Check.ANSWERS in self.pending else each

        return list(map(seen, sets))

    def keeps(self, old: EngineSet) -> bool:
        """The fallback's StatefulSets stay even when empty. They hold its connector, its zone and its commit."""
        return self.fallback is not None and old.revision == self.fallback.of(old.role)

    # What the routers are told.

    @cached_property
    def share(self) -> int:
        """Of the new sessions, in percent. A canary that lacks some of its engines gets that much less."""
        if self.check is not Check.CANARY or not (canary := self.asked.rollout.canary):
            return 0
        needed = {role: min(self.asked.desired(role), self._engines_on_trial(role)) for role in self.changed_roles}
        parts = (len(self.serving(self.latest, [role])) / count for role, count in needed.items() if count)
        return math.ceil(canary.percent * min([1.0, *parts]))

    @property
    def canary_name(self) -> str:
        """Routers count afresh when it changes."""
        return f"{self.latest.number}-{self.share}"

    def marks(self, role: Role) -> dict[str, str]:
        """Returns labels for the role's Service. They reach a router in the same object as the engines do."""
        sets = {each.revision: each for each in self.observed.engine_sets if each.role is role}
        marks = {labels.CANARY: self.canary_name} if self.share and role in self.changed_roles else {}
        for revision in {*sets, self.running.of(role)}:
            if self._is_unverified(role, revision):
                marks[labels.UNVERIFIED_PREFIX + revision] = "true"
            if self._is_on_trial(role, revision):
                marks[labels.SHARE_PREFIX + revision] = str(self.share)
            elif revision in sets and self._is_discarded(sets[revision]):
                marks[labels.SHARE_PREFIX + revision] = "0"
        return marks

    @property
    def unverified(self) -> list[EngineSet]:
        return [each for each in self.observed.engine_sets if self._is_unverified(each.role, each.revision)]

    def _is_unverified(self, role: Role, revision: str) -> bool:
        owners = [self.latest] if self._is_on_trial(role, revision) else self._owners(role, revision)
        has_failed = any(each.failure and each.failure.check is Check.HANDOFF for each in owners)
        is_checked = has_failed or all(map(self.spec.desired, Role))  # one role alone has no pair to check
        has_passed = any(Check.HANDOFF in each.passed for each in owners)
        return is_checked and bool(owners) and not has_passed and Check.HANDOFF not in self.skipped

    def _is_on_trial(self, role: Role, revision: str) -> bool:
        is_new = role in self.changed_roles and revision == self.latest.of(role)
        return is_new and bool(self.fallback and self.pending)

    def _is_discarded(self, engines: EngineSet) -> bool:
        """Whether its revision has failed or been edited away, before it became good, and there is a good one."""
        owners = self._owners(engines.role, engines.revision)
        is_unproven = bool(owners) and self.running not in owners and not any(each.is_good for each in owners)
        return is_unproven and (self.running.is_good or self.fallback is not None)

    def _owners(self, role: Role, revision: str) -> list[Revision]:
        return [each for each in self.revisions if each.of(role) == revision]

    def _engines_on_trial(self, role: Role) -> int:
        goal, canary = self._goals[role], self.asked.rollout.canary
        if self._first_pair_takes_all and Check.CANARY in self.pending:
            return int(role is Role.PREFILL)
        if self.check is not Check.CANARY or not canary:
            return 1
        return max(1, min(math.ceil(canary.percent * goal.desired / 100), goal.desired + goal.max_surge - 1))

    @property
    def _first_pair_takes_all(self) -> bool:
        """Whether a new pair would leave no old engine. The canary then comes first, with prefill serving alone."""
        has_one_pair = all(goal.desired + goal.max_surge == 1 for goal in self._goals.values())
        return has_one_pair and len(self.changed_roles) == len(Role)

    @property
    def _old_side_can_serve(self) -> bool:
        """Where requests must be split, it needs a pair of its own."""
        has_room = all(self._goals[role].desired + self._goals[role].max_surge > 1 for role in self.changed_roles)
        return has_room or self.asked.router.fallback_policy != "Fail"

    @cached_property
    def _goals(self) -> dict[Role, Goal]:
        return rollout_goals(self.asked)
