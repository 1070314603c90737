"""Which endpoints have each anchor cached, in bounded memory. See `kvpush_connector.cache_report`.

An endpoint's own reports are the authority. Where this router has just sent a prompt counts too, until a report could
have shown it. An endpoint that makes no reports is taken to have all that it was lately sent.
"""

import math
from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from kvpush_connector.cache_report import CacheReport
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.prefixes import CHUNK_BYTES, Prefix

MOST_ANCHORS = 2**18  # over all endpoints
GUESS_SECONDS = 3  # by then an endpoint has read a request, unless it is in a very long step


@dataclass
class Known:
    """What one endpoint has. The oldest anchor comes first."""

    alone: tuple[Endpoint]  # shared by all the anchors that no other endpoint has
    anchors: dict[int, bool] = field(default_factory=dict)  # whether it has reported each
    guesses: deque[tuple[float, Iterable[int]]] = field(default_factory=lambda: deque(maxlen=4096))
    reports: bool = False


class CacheIndex:
    def __init__(self) -> None:
        self._holders: dict[int, tuple[Endpoint, ...]] = {}
        self._known: dict[Endpoint, Known] = {}

    def find(self, prefix: Prefix) -> dict[Endpoint, int]:
        """Returns how many of the prompt's first bytes each endpoint has, with the most first."""
        found: dict[Endpoint, int] = {}
        last: tuple[Endpoint, ...] = ()
        holders = list(map(self._holders.get, prefix.all_anchors()))
        for chunks in range(len(holders), 0, -1):
            if (some := holders[chunks - 1]) and some != last:
                last = some
                for endpoint in some:
                    found.setdefault(endpoint, chunks * CHUNK_BYTES)
        return found

    def holders_of(self, anchor: int | None) -> tuple[Endpoint, ...]:
        return () if anchor is None else self._holders.get(anchor, ())

    def note_sent(self, endpoint: Endpoint, anchors: Iterable[int], now: float) -> None:
        known = self._of(endpoint)
        for anchor in anchors:
            self._add(known, anchor, is_reported=known.anchors.get(anchor, False))
        if known.reports:
            known.guesses.append((now, anchors))
        self._trim(known)

    def learn(self, endpoint: Endpoint, report: CacheReport, asked_at: float) -> None:
        known = self._of(endpoint)
        evicted = known.anchors.keys() - set(report.added) if report.is_whole else report.evicted
        known.reports = True
        for anchor in evicted:
            self._remove(known, anchor)
        for anchor in report.added:
            self._add(known, anchor, is_reported=True)
        while known.guesses and known.guesses[0][0] < asked_at - GUESS_SECONDS:
            for anchor in known.guesses.popleft()[1]:
                if known.anchors.get(anchor) is False:
                    self._remove(known, anchor)
        self._trim(known)

    def keep_only(self, endpoints: Container[Endpoint]) -> None:
        for endpoint in [each for each in self._known if each not in endpoints]:
            self._trim(self._known[endpoint], most=0)
            del self._known[endpoint]

    def _of(self, endpoint: Endpoint) -> Known:
        return self._known.get(endpoint) or self._known.setdefault(endpoint, Known((endpoint,)))

    def _add(self, known: Known, anchor: int, is_reported: bool) -> None:
        if known.anchors.pop(anchor, None) is None:
            self._holders[anchor] = self._holders.get(anchor, ()) + known.alone
        known.anchors[anchor] = is_reported

    def _remove(self, known: Known, anchor: int) -> None:
        if known.anchors.pop(anchor, None) is not None and len(holders := self._holders.pop(anchor)) > 1:
            self._holders[anchor] = tuple(each for each in holders if each is not known.alone[0])

    def _trim(self, known: Known, most: float = math.inf) -> None:
        """It drops a tenth more than it must, since finding a dict's first key after many deletions is slow."""
        if len(known.anchors) > (most := min(most, MOST_ANCHORS / max(16, len(self._known)))):
            for anchor in list(known.anchors)[: len(known.anchors) - int(0.9 * most)]:
                self._remove(known, anchor)
