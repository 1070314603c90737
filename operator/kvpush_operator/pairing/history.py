"""What has been measured of one resource's pushes: for each pair, and across all of them.

A push takes a fixed time, plus a time for each token. The fixed time is counted as so many extra tokens, the same for
all pairs. That leaves one number for each push, its *pace*: the logarithm of its seconds for a token. So a probe and a
long prompt can be compared.
"""

import math
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from statistics import median

from kvpush_common.plan import BROKEN_STATES, Plan
from kvpush_connector.contract import PushKind
from kvpush_operator.pairing.counters import Measurements
from kvpush_operator.pairing.pool import Pair
from kvpush_operator.pairing.sequential_test import SequentialTest

FAILURES_IN_A_ROW = 2
SMOOTHING = 0.05  # how far one scrape moves the typical size of a push
FIRST_GUESS_AT_NOISE, LEAST_NOISE = 0.35, 0.1
MOST_FIXED_SHARE = 0.9  # of a large push

Sample = tuple[float, float]  # tokens and seconds: the means over one scrape


@dataclass
class PairHistory:
    failures: int = 0
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=16))  # of large pushes
    small: Sample | None = None  # until it has been compared with a large one
    test: SequentialTest = field(default_factory=SequentialTest)

    def keep_newest(self, count: int) -> None:
        while len(self.samples) > count:
            self.samples.popleft()

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES_IN_A_ROW


class History:
    def __init__(self, published: Plan) -> None:
        """Starts from the pairs of the published plan, with its broken ones still failing."""
        # Its keys are the pairs that exist: a pair that is not here is neither measured nor planned.
        self.pairs = {
            pair: PairHistory(FAILURES_IN_A_ROW if planned.state in BROKEN_STATES else 0)
            for pair, planned in published.pairs().items()
        }
        self.peer_slots: dict[str, int] = {}  # how many each endpoint has used
        self.typical_tokens, self.bytes_per_token = published.typical_tokens, published.bytes_per_token
        self.fixed_tokens = 0.0
        self.noise = FIRST_GUESS_AT_NOISE  # the standard deviation of one pair's paces
        self.fresh: list[Pair] = []  # those that got a sample from the last scrape
        self.just_worked: set[Pair] = set()  # those on which it showed a handoff that succeeded
        self._fixed_tokens: deque[float] = deque(maxlen=200)
        self._steps: deque[float] = deque(maxlen=1000)  # from one of a pair's paces to its next

    def pace(self, sample: Sample) -> float:
        return math.log(sample[1] / (sample[0] + self.fixed_tokens))

    def add(self, new: Measurements) -> None:
        self.peer_slots |= new.peer_slots
        for pair in (new.succeeded.keys() | new.failed.keys()) & self.pairs.keys():
            history, failed = self.pairs[pair], new.failed[pair]
            history.failures = 0 if new.succeeded[pair] > failed / 2 else history.failures + int(failed)
        self.fresh, self.just_worked = [], {pair for pair, count in new.succeeded.items() if count}
        for (pair, kind), pushes in new.pushes.items():
            if pair not in self.pairs or min(pushes.count, pushes.seconds, pushes.tokens) <= 0:
                continue
            history, sample = self.pairs[pair], (pushes.tokens / pushes.count, pushes.seconds / pushes.count)
            if kind is PushKind.SMALL:
                history.small = sample
            else:
                self._steps += [abs(self.pace(sample) - self.pace(history.samples[-1]))] if history.samples else []
                history.samples.append(sample)
                self.fresh.append(pair)
                self.typical_tokens += SMOOTHING * (sample[0] - self.typical_tokens)
                self.bytes_per_token = round(pushes.size / pushes.tokens) or None
            if history.small and history.samples:
                self._fixed_tokens.append(_fixed_tokens(history.small, history.samples[-1]))
                history.small = None
        self.fixed_tokens = median(self._fixed_tokens or [0.0])
        if len(self._steps) >= 40:
            self.noise = max(LEAST_NOISE, 1.05 * median(self._steps))  # that factor holds for a normal distribution

    def keep(self, stayed: Container[str], pool_of: Mapping[str, str]) -> None:
        """Forgets the endpoints that have not stayed, and each pair whose two ends are no longer in one pool."""
        self.pairs = {(p, d): h for (p, d), h in self.pairs.items() if p in pool_of and pool_of[p] == pool_of.get(d)}
        self.peer_slots = {name: used for name, used in self.peer_slots.items() if name in stayed}


def _fixed_tokens(small: Sample, large: Sample) -> float:
    """Draws a line through two pushes of one pair, and returns how many tokens its fixed time is worth."""
    share = min(MOST_FIXED_SHARE, small[1] / large[1])
    return max(0.0, (share * large[0] - small[0]) / (1 - share))
