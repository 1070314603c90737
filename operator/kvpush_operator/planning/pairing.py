"""From a prefill engine's push counters to weights: each decode peer gets a share in proportion to its bandwidth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from kvpush_common.plan import Plan

MEMORY = 0.7  # what is kept of the earlier pushes each time new ones are seen
SLOWEST_SHARE = 0.05  # of the fastest peer's, so that a link is still measured once it heals
SMALLEST_CHANGE = 0.05


@dataclass(frozen=True)
class Totals:
    seconds: float = 0.0
    size: float = 0.0


@dataclass
class Bandwidths:
    _counters: dict[tuple[str, str], Totals] = field(default_factory=dict)
    _recent: dict[tuple[str, str], Totals] = field(default_factory=dict)

    def observe(self, pair: tuple[str, str], now: Totals) -> None:
        before = self._counters.get(pair, Totals())
        if now.size < before.size:  # an engine restarted
            before = Totals()
        self._counters[pair] = now
        if now.size > before.size and now.seconds > before.seconds:
            recent = self._recent.get(pair, Totals())
            seconds, size = now.seconds - before.seconds, now.size - before.size
            self._recent[pair] = Totals(recent.seconds * MEMORY + seconds, recent.size * MEMORY + size)

    def of(self, pairs: set[tuple[str, str]]) -> dict[tuple[str, str], float]:
        """Also forgets every other pair."""
        self._counters = {pair: totals for pair, totals in self._counters.items() if pair in pairs}
        self._recent = {pair: totals for pair, totals in self._recent.items() if pair in pairs}
        return {pair: totals.size / totals.seconds for pair, totals in self._recent.items()}


def next_plan(
    peers: Mapping[str, Sequence[str]], bandwidths: Mapping[tuple[str, str], float], old: Plan | None
) -> Plan:
    weights = {}
    for prefill, decodes in peers.items():
        known = [bandwidths[prefill, decode] for decode in decodes if (prefill, decode) in bandwidths] or [1.0]
        speeds = {d: max(bandwidths.get((prefill, d), median(known)), SLOWEST_SHARE * max(known)) for d in decodes}
        row = {decode: round(speed / sum(speeds.values()), 4) for decode, speed in speeds.items()}
        before = old.weights.get(prefill, {}) if old else {}
        steady = before.keys() == row.keys() and all(abs(row[d] - before[d]) < SMALLEST_CHANGE for d in row)
        weights[prefill] = before if steady else row
    return Plan(weights=weights)
