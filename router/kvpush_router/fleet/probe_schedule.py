"""Decides which pairs to probe, and when.

A probe is two synthetic handoffs, one tiny and one large. It warms a new pair before any user needs it, finds out when
a failed pair works again, and keeps the operator's measurements fresh where users' requests do not. New pairs are
probed at once. All other probes share a budget, and the most urgent go first.

A stand-in's probe delays its streams. So its pair is probed only when it is new, and seldom while it fails.
"""

import math
from collections import deque
from enum import IntEnum
from itertools import chain, takewhile

from kvpush_common.plan import PairState
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.snapshot import Snapshot

# On EFA, small and large writes take different paths, and each has been seen to fail alone.
PROBE_TOKENS = (8, 512)
SURPRISING_SECONDS = 1  # between probes in a row. The operator takes all the pushes of one scrape as one sample
SUSPECT_SECONDS = 6  # not more often, since a probe takes a prefill step from users
IDLE_SECONDS = 60
BUSY_PREFILL_DELAY_SECONDS = 5
FAILED_STAND_IN_SECONDS = 5  # more than its backoff, for each failure in a row, up to `IDLE_SECONDS`
BURST = 4
MOST_AT_ONCE = 16
PAIRS_REVIEWED_PER_SECOND = 2000


class Urgency(IntEnum):
    """Why a pair is probed. Lower values go first."""

    NEW = 0
    FAILED = 1
    SURPRISING = 2  # its last push was much slower or faster than planned, and the operator needs a few more
    ROUTINE = 3


def next_probe(pair: Pair) -> tuple[Urgency, float]:
    """Returns how urgent the pair's next probe is, and the time from which it is due."""
    health = pair.health
    if pair.has_stand_in and health.failures:
        pause = min(IDLE_SECONDS, FAILED_STAND_IN_SECONDS * (health.failures - 1))
        return Urgency.ROUTINE, health.backoff_until + pause
    if pair.has_stand_in:
        return (Urgency.ROUTINE, math.inf) if health.is_warm else (Urgency.NEW, 0.0)  # after the other new ones
    if health.failures:
        return Urgency.FAILED, health.backoff_until
    if not health.is_warm:
        return Urgency.NEW, -pair.weight  # always in the past, and the heaviest pair first
    if health.wants_probe:
        return Urgency.SURPRISING, health.measured_at + SURPRISING_SECONDS * (health.surprises > 1)
    if pair.state is not PairState.OK or health.slow_until > health.measured_at:
        # Jitter keeps routers from probing in step, which would slow each probe. The clock's fraction is random enough.
        jitter = 0.75 + health.measured_at * 1000 % 1 / 2
        return Urgency.ROUTINE, health.measured_at + SUSPECT_SECONDS * jitter
    return Urgency.ROUTINE, health.measured_at + IDLE_SECONDS + BUSY_PREFILL_DELAY_SECONDS * bool(pair.prefill.requests)


def probe_sizes(pair: Pair) -> tuple[int, ...]:
    """On a pair that works, the large handoff goes first, so that the tiny one's answer brings its time."""
    return PROBE_TOKENS[::-1] if pair.health.is_warm and not pair.health.failures else PROBE_TOKENS


class ProbeSchedule:
    """Looking at every pair is costly in a large fleet. So one review lists those that are due, for many a `take`."""

    def __init__(self, probes_per_minute: float, now: float, uses_stand_ins: bool = False) -> None:
        self._uses_stand_ins = uses_stand_ins
        self._probes_per_second = probes_per_minute / 60
        self._budget, self._refilled_at = float(BURST), now
        self._due: deque[Pair] = deque()
        self._running: set[tuple[Endpoint, Endpoint]] = set()
        self._reviewed: Snapshot | None = None
        self._review_at = 0.0

    def _review(self, snapshot: Snapshot, now: float) -> None:
        every_pair = chain(snapshot.pairs(), snapshot.stand_in_pairs() if self._uses_stand_ins else ())
        pairs = [pair for pair in every_pair if (pair.prefill, pair.decode) not in self._running]
        self._reviewed, self._review_at = snapshot, now + len(pairs) / PAIRS_REVIEWED_PER_SECOND
        due = [(when, pair) for pair in pairs if (when := next_probe(pair))[1] <= now]
        in_order = [pair for _, pair in sorted(due, key=lambda each: each[0])]
        # New pairs that give an endpoint its first warm pair go ahead, so that the whole fleet can serve soon.
        covered: set[Endpoint] = set()
        first: dict[Pair, None] = {}
        for pair in takewhile(lambda pair: next_probe(pair)[0] is Urgency.NEW, in_order):
            if not (pair.prefill in covered and pair.decode in covered):
                covered |= {pair.prefill, pair.decode}
                first[pair] = None
        self._due = deque(first | dict.fromkeys(in_order))

    def take(self, snapshot: Snapshot, now: float) -> list[Pair]:
        """Returns the pairs to probe now, and charges them to the budget. Call `end` after each."""
        if snapshot is not self._reviewed or now >= self._review_at:
            self._review(snapshot, now)
        earned = (now - self._refilled_at) * self._probes_per_second
        self._budget, self._refilled_at = min(BURST, self._budget + earned), now
        taken: list[Pair] = []
        while self._due and len(self._running) < MOST_AT_ONCE:
            cost = 0 if next_probe(self._due[0])[0] is Urgency.NEW else 1
            if self._budget < cost:
                break
            self._budget -= cost
            taken.append(self._due.popleft())
            taken[-1].health.wants_probe = False
            self._running.add((taken[-1].prefill, taken[-1].decode))
        return taken

    def end(self, pair: Pair) -> None:
        self._running.remove((pair.prefill, pair.decode))

    def end_all(self) -> None:
        self._running.clear()
