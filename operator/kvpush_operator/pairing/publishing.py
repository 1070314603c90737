"""Decides whether a freshly drafted plan is worth publishing, and what to say about it.

A change of a weight or a state is published at once, under a new version. A change of health is published at once,
under the same version. Measured figures alone are published only if some were missing or are far off, so that noise
causes no writes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from kvpush_common.plan import Health, PairState, Plan, PlannedPair
from kvpush_operator.pairing.findings import FABRIC_FAULTS, Fabric, explain
from kvpush_operator.pairing.history import History
from kvpush_operator.pairing.pool import Pair

FIRST_FIGURES_SECONDS = 5
MIN_REFRESH_INTERVAL_SECONDS = 60
STALE_FIGURE = math.log(1.5)


@dataclass(frozen=True)
class Update:
    plan: Plan
    why: str | None  # the message of an Event; none when only the figures are fresher
    is_worse: bool = False
    alarm: Health | None = None  # a new fault of the fabric, if `why` is taken up by a change of the plan


class Publisher:
    def __init__(self, published: Plan) -> None:
        self.plan, self.pairs = published, published.pairs()
        self._published_at = -math.inf

    def offer(
        self, draft: Plan, pairs: dict[Pair, PlannedPair], history: History, fabric: Fabric, now: float
    ) -> Update | None:
        """Returns None if the published plan should stay. `pairs` are the draft's."""
        old = self.plan
        why: str | None = None
        if _decisions(pairs) != _decisions(self.pairs):
            draft = msgspec.structs.replace(draft, version=draft.version + 1)
            why = f"Plan {draft.version}: {explain(old, draft)}."
        elif draft.health.reason != old.health.reason:
            why = draft.health.message if False in (draft.health.ok, old.health.ok) else None
        elif (draft.health, draft.policy) == (old.health, old.policy) and not self._is_stale(pairs, history, now):
            return None
        is_expected = fabric.avoids_efa and draft.health.reason == "BandwidthLow"
        has_turned_bad = draft.health.ok is False and draft.health.reason != old.health.reason and not is_expected
        is_worse = has_turned_bad or bool(_unhealthy(pairs) - _unhealthy(self.pairs))
        needs_alarm = has_turned_bad and draft.health.reason in FABRIC_FAULTS and draft.version != old.version
        self.plan, self.pairs, self._published_at = draft, pairs, now
        return Update(draft, why, is_worse, draft.health if needs_alarm else None)

    def _is_stale(self, pairs: Mapping[Pair, PlannedPair], history: History, now: float) -> bool:
        """Whether the published figures lack a pair that is now measured, or are far from the fresh ones."""
        waited, drifts = now - self._published_at, [0.0]
        for pair, fresh in pairs.items():
            old, new = self.pairs[pair].seconds(history.typical_tokens), fresh.seconds(history.typical_tokens)
            if new and not old and waited >= FIRST_FIGURES_SECONDS:
                return True
            drifts += [abs(math.log(new / old))] if new and old else []
        return waited >= MIN_REFRESH_INTERVAL_SECONDS and max(drifts) > max(STALE_FIGURE, 3 * history.noise)


def _decisions(pairs: Mapping[Pair, PlannedPair]) -> dict[Pair, tuple[float, PairState]]:
    return {pair: (planned.weight, planned.state) for pair, planned in pairs.items()}


def _unhealthy(pairs: Mapping[Pair, PlannedPair]) -> set[tuple[Pair, PairState]]:
    return {(pair, planned.state) for pair, planned in pairs.items() if planned.state is not PairState.OK}
