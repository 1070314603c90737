"""Counts what clients ask of this router, for the operator's autoscaler. Engines know only what has reached them."""

from collections import Counter

from kvpush_common.router_contract import Demand
from kvpush_connector.contract import Role
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.placement import Placement, Reason, Split, Unsplit
from kvpush_router.scheduling.request import RequestState


class DemandMeter:
    def __init__(self) -> None:
        self.counts = Counter[str]()  # by the fields of `Demand`
        self.open_requests, self.last_ended_at = Counter[bool](), dict[bool, float]()  # by whether they generate

    def count_ended(self, how: str) -> None:
        self.counts[f"{how}_requests"] += 1

    def count_cache_use(self, reused: int, moved: int, recomputed: int) -> None:
        self.counts.update(reused_tokens=reused, moved_prefix_tokens=moved, recomputed_tokens=recomputed)

    def report(self, now: float) -> Demand:
        idle = {generates: now - at for generates, at in self.last_ended_at.items()}
        idle |= dict.fromkeys(+self.open_requests, 0.0)
        return Demand(min(idle.values(), default=None), **self.counts, generating_idle_seconds=idle.get(True))


class MeteredDemand:
    """One request's part in the counts. Whoever makes one must end it."""

    def __init__(self, meter: DemandMeter, request: RequestState, snapshot: Snapshot) -> None:
        self._meter, self._request, self._is_placed = meter, request, False
        self._tokens = request.facts.tokens_within(snapshot.most_tokens)  # no engine would compute more
        self._is_for_prefill = request.unsplit_reason is None
        meter.open_requests[request.facts.generates] += 1
        self._add(1, "queued", "unplaced")

    def note_placed(self, placement: Placement) -> None:
        """Only its first placement counts."""
        if self._is_placed or not self._request.facts.generates:
            return
        self._is_placed, counts = True, self._meter.counts
        self._add(-1, "queued", "unplaced")
        reason = placement.reason if isinstance(placement, Unsplit) else None
        counts["placed_requests"] += 1
        counts["whole_on_decode"] += reason is Reason.PREFILL_BUSY
        counts["whole_on_prefill"] += reason is Reason.DECODE_BUSY
        new_tokens = round(self._tokens * (1 if placement.new_share is None else placement.new_share))
        if isinstance(placement, Split) and placement.pair.has_stand_in:
            counts["on_stand_ins"] += 1
            counts["moved_tokens"] += new_tokens
        elif isinstance(placement, Split):
            counts["decodes_own_tokens"] += min(placement.local_below, self._request.affinity.new_tokens)
        elif placement.endpoint.role is Role.DECODE:
            is_for_prefill = self._is_for_prefill and reason is not Reason.CACHED_PREFIX
            counts["moved_tokens" if is_for_prefill else "decodes_own_tokens"] += new_tokens

    def end(self, now: float) -> None:
        self._meter.open_requests[self._request.facts.generates] -= 1
        self._meter.last_ended_at[self._request.facts.generates] = now
        if not self._is_placed:
            self._add(-1, "queued")

    def _add(self, sign: int, *kinds: str) -> None:
        for kind in kinds if self._request.facts.generates else ():
            self._meter.counts[f"{kind}_requests"] += sign
            self._meter.counts[f"{kind}_tokens"] += sign * self._tokens * self._is_for_prefill
