"""Turns each role's need into a count.

- A role grows as soon as it needs to, by any number of engines. Engines that are starting or Pending count as there.
- It shrinks only to what its highest need of late would fit in, with a margin, and never soon after it has grown.
- If the budget is too small for both, it is shared so that the more overloaded role gets the next engine.
- A role grows into another's GPUs only when that one's engines have stopped, so the budget is never overdrawn.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kvpush_connector.contract import Role

SHRINK_MARGIN = 0.05
WORTH_A_MOVE = 0.9  # the giver must end up with at most this share of the taker's present overload


@dataclass(frozen=True)
class Claim:
    """One role's case for engines. A role that is not autoscaled has `fewest` and `most` at its count."""

    count: int
    fewest: int
    most: int
    gpus: int  # in each engine
    held_gpus: int = 0  # by its pods, of any revision. Some may be draining, or still waiting for a node
    need: float = 0.0
    highest_need: float | None = None  # of late. None while it may not shrink

    @property
    def wanted(self) -> int:
        keep = self.count if self.highest_need is None else math.ceil(self.highest_need * (1 + SHRINK_MARGIN))
        return min(self.most, max(self.fewest, math.ceil(self.need), min(self.count, keep)))


def next_counts(claims: Mapping[Role, Claim], budget: int | None) -> dict[Role, int]:
    if budget is None:
        return {role: claim.wanted for role, claim in claims.items()}
    counts = {role: min(claim.count, claim.wanted) for role, claim in claims.items()}
    goals = dict(counts)
    while _add_one_engine(claims, goals, budget):
        pass
    counts = {role: min(count, goals[role]) for role, count in counts.items()}
    for role in sorted(claims, key=lambda role: -_overload(claims[role].need, counts[role])):
        taken = sum(max(counts[r], claim.count) * claim.gpus for r, claim in claims.items())
        taken += sum(max(0, claim.held_gpus - claim.count * claim.gpus) for claim in claims.values())
        counts[role] = max(counts[role], min(goals[role], counts[role] + (budget - taken) // claims[role].gpus))
    return counts


def _add_one_engine(claims: Mapping[Role, Claim], goals: dict[Role, int], budget: int) -> bool:
    """Gives it to the more overloaded of the roles that want one, from free GPUs or else from the other role."""
    free = budget - sum(goals[role] * claim.gpus for role, claim in claims.items())
    wanting = [role for role, claim in claims.items() if goals[role] < claim.wanted]
    for taker in sorted(wanting, key=lambda role: -_overload(claims[role].need, goals[role])):
        giver = Role.DECODE if taker is Role.PREFILL else Role.PREFILL
        left = goals[giver] - max(0, math.ceil((claims[taker].gpus - free) / claims[giver].gpus))
        if left == goals[giver] or _may_give(claims[giver], left, _overload(claims[taker].need, goals[taker])):
            goals[taker], goals[giver] = goals[taker] + 1, left
            return True
    return False


def _may_give(giver: Claim, left: int, takers_overload: float) -> bool:
    if giver.highest_need is None or left < giver.fewest:
        return False
    return _overload(giver.highest_need, left) < WORTH_A_MOVE * takers_overload


def _overload(need: float, count: int) -> float:
    return need / max(1, count)
