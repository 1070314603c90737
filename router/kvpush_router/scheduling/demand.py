"""Counts what clients ask of this router, for the operator's autoscaler. Engines know only what has reached them."""

from collections import Counter

from kvpush_common.router_contract import Demand
from kvpush_router.scheduling.placement import Placement, Reason, Unsplit
from kvpush_router.scheduling.request import RequestFacts


class DemandMeter:
    """Each request is told of once as it `arrives`, once as it `is_placed` if it ever is, and once as it `ends`."""

    def __init__(self) -> None:
        self._counts, self._open = Counter[str](), 0
        self._last_ended_at: float | None = None

    def arrives(self, facts: RequestFacts) -> None:
        self._open += 1
        self._add(facts, 1, "queued", "unplaced")

    def is_placed(self, facts: RequestFacts, placement: Placement) -> None:
        self._add(facts, -1, "queued", "unplaced")
        reason = placement.reason if isinstance(placement, Unsplit) else None
        self._counts["placed_requests"] += facts.generates
        self._counts["whole_on_decode"] += reason is Reason.PREFILL_BUSY
        self._counts["whole_on_prefill"] += reason is Reason.DECODE_BUSY
        self._counts["late_requests"] += placement.is_late

    def ends(self, facts: RequestFacts, was_placed: bool, now: float) -> None:
        self._open, self._last_ended_at = self._open - 1, now
        if not was_placed:
            self._add(facts, -1, "queued")

    def report(self, now: float) -> Demand:
        idle_seconds = None if self._last_ended_at is None else now - self._last_ended_at
        return Demand(0.0 if self._open else idle_seconds, **self._counts)

    def _add(self, facts: RequestFacts, sign: int, *kinds: str) -> None:
        for kind in kinds if facts.generates else ():
            self._counts[f"{kind}_requests"] += sign
            self._counts[f"{kind}_tokens"] += sign * facts.tokens
