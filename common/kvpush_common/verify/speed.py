"""Works out a pair's fixed cost and bandwidth from how an engine's counters grew while the pair was checked.

Users' pushes to that peer during the check count too.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from kvpush_connector.contract import PUSH_BYTES_METRIC, PUSH_SECONDS_METRIC, PushKind

Totals = Mapping[tuple[str, str], float]  # by kind of push, and by one of PARTS

PARTS = ("count", "bytes", "seconds")
KVPUSH_SERIES = {
    f"{PUSH_SECONDS_METRIC}_count": "count",
    f"{PUSH_SECONDS_METRIC}_sum": "seconds",
    f"{PUSH_BYTES_METRIC}_total": "bytes",
}
# A stock connector counts each rank's transfers apart, but those of all peers and all sizes together.
STOCK_SERIES = {
    "vllm:nixl_xfer_time_seconds_count": "count",
    "vllm:nixl_xfer_time_seconds_sum": "seconds",
    "vllm:nixl_bytes_transferred_sum": "bytes",
}


@dataclass(frozen=True)
class Speed:
    fixed_seconds: float | None = None
    bytes_per_second: float | None = None


def read_totals(page: str, peer_engine_id: str | None, ranks: int) -> Totals:
    """Reads the totals of KVPush's pushes to that peer. With no peer, it reads a stock connector's transfers."""
    totals: defaultdict[tuple[str, str], float] = defaultdict(float)
    for sample in (sample for family in text_string_to_metric_families(page) for sample in family.samples):
        if peer_engine_id is None and (part := STOCK_SERIES.get(sample.name)):
            totals[PushKind.LARGE, part] += sample.value / (1 if part == "bytes" else ranks)
        elif (part := KVPUSH_SERIES.get(sample.name)) and sample.labels.get("peer_engine_id") == peer_engine_id:
            totals[sample.labels["kind"], part] += sample.value
    return totals


def transfers_between(before: Totals, after: Totals) -> float:
    return sum(value - before.get(key, 0) for key, value in after.items() if key[1] == "count")


def speed_between(before: Totals, after: Totals) -> Speed:
    """Fits a line through the mean small push and the mean large one. With no small one, the fixed cost is unknown."""

    def mean(kind: PushKind) -> tuple[float, float] | None:
        count, size, seconds = (after.get((kind, part), 0) - before.get((kind, part), 0) for part in PARTS)
        return (size / count, seconds / count) if min(count, size, seconds) > 0 else None

    small, large = mean(PushKind.SMALL), mean(PushKind.LARGE)
    if not (small and large):
        return Speed(small[1] if small else None, large[0] / large[1] if large else None)
    (small_size, small_seconds), (large_size, large_seconds) = small, large
    if large_size <= small_size or large_seconds <= small_seconds:  # noise hides the slope
        return Speed(small_seconds, large_size / large_seconds)
    rate = (large_size - small_size) / (large_seconds - small_seconds)
    fixed = max(0.0, small_seconds - small_size / rate)
    return Speed(fixed, large_size / (large_seconds - fixed))
