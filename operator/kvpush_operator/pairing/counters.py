"""Turns scrapes of ever-growing counters into what happened since the last one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from kvpush_common import router_contract
from kvpush_connector import contract
from kvpush_connector.contract import PushKind
from kvpush_operator.pairing.pool import Pair

Series = tuple[str, tuple[tuple[str, str], ...]]

PARTS = {
    f"{contract.PUSH_SECONDS_METRIC}_count": "count",
    f"{contract.PUSH_SECONDS_METRIC}_sum": "seconds",
    f"{contract.PUSH_TOKENS_METRIC}_total": "tokens",
    f"{contract.PUSH_BYTES_METRIC}_total": "size",
    f"{router_contract.TRANSFER_SECONDS}_count": "count",
    f"{router_contract.TRANSFER_SECONDS}_sum": "seconds",
    f"{router_contract.TRANSFER_TOKENS}_total": "tokens",
}
OUTCOMES = (f"{router_contract.HANDOFFS}_total", f"{router_contract.PROBES}_total")
WANTED = (*PARTS, *OUTCOMES, contract.PEER_SLOTS_METRIC)


@dataclass
class Pushes:
    count: float = 0.0
    seconds: float = 0.0
    tokens: float = 0.0
    size: float = 0.0


@dataclass
class Measurements:
    """What has happened on each pair since the last scrape."""

    pushes: defaultdict[tuple[Pair, PushKind], Pushes] = field(default_factory=lambda: defaultdict(Pushes))
    succeeded: defaultdict[Pair, float] = field(default_factory=lambda: defaultdict(float))
    failed: defaultdict[Pair, float] = field(default_factory=lambda: defaultdict(float))
    peer_slots: dict[str, int] = field(default_factory=dict)


class Counters:
    def __init__(self) -> None:
        self._last: dict[str, dict[Series, float]] = {}

    def read(self, source: str, page: str, measured: Measurements) -> None:
        """Adds what is new on one pod's page. A scrape that was missed shows up in the next."""
        now = _parse(page)
        before = self._last.get(source)
        self._last[source] = now
        # If one counter of a label set fell, its process restarted or the set was dropped: all of it starts from 0.
        reset = {labels for (name, labels), value in now.items() if value < (before or {}).get((name, labels), 0)}
        for (name, label_set), value in now.items():
            labels = dict(label_set)
            pair = labels.get("prefill", source), labels.get("decode") or labels.get("peer", "")
            grown = value - (0 if label_set in reset else (before or {}).get((name, label_set), 0))
            if name == contract.PEER_SLOTS_METRIC:
                measured.peer_slots[source] = int(value)
            elif name in PARTS and grown and labels.get("kind") in (PushKind.SMALL, PushKind.LARGE):
                pushes = measured.pushes[pair, PushKind(labels["kind"])]
                setattr(pushes, PARTS[name], getattr(pushes, PARTS[name]) + grown)
            elif labels.get("outcome") in router_contract.ENGINE_LOST:
                continue
            elif name in OUTCOMES and grown and before is not None:  # on a first page, their order is unknown
                (measured.succeeded if labels.get("outcome") == router_contract.OK else measured.failed)[pair] += grown

    def keep(self, sources: Iterable[str]) -> None:
        self._last = {source: self._last[source] for source in sources if source in self._last}


def _parse(page: str) -> dict[Series, float]:
    lines = "\n".join(line for line in page.splitlines() if line.startswith(WANTED))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return {(s.name, tuple(sorted(s.labels.items()))): s.value for s in samples if 0 <= s.value < 1e18}
