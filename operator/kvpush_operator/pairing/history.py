"""What has been measured of one resource's pushes: for each pair, and across all of them."""

from collections.abc import Container, Mapping
from statistics import median

from kvpush_common.plan import BROKEN_STATES, Plan
from kvpush_connector.contract import PushKind
from kvpush_operator.pairing.counters import Measurements
from kvpush_operator.pairing.estimates import FAILURES_IN_A_ROW, Noise, PairHistory

SMOOTHING = 0.05  # how far one scrape moves the typical size of a push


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
        self._noise = Noise()
        self.noise = self._noise.level()
        self._usual_fixed_seconds = 0.0

    def add(self, new: Measurements) -> None:
        self.peer_slots |= new.peer_slots
        for pair in (new.succeeded.keys() | new.failed.keys()) & self.pairs.keys():
            self.pairs[pair].add_outcomes(new.succeeded[pair], new.failed[pair])
        for (pair, kind), pushes in new.pushes.items():
            if pair in self.pairs and min(pushes.count, pushes.seconds, pushes.tokens) > 0:
                sample = pushes.tokens / pushes.count, pushes.seconds / pushes.count
                if kind is PushKind.LARGE:
                    self._noise.add(sample, self.pairs[pair].estimate)
                    self.typical_tokens += SMOOTHING * (sample[0] - self.typical_tokens)
                    self.bytes_per_token = round(pushes.size / pushes.tokens) or None
                self.pairs[pair].add(sample, kind is PushKind.SMALL, self._usual_fixed_seconds, self.noise)
        fixed = [h.estimate.fixed for h in self.pairs.values() if h.estimate and h.knows_its_fixed_cost]
        self.noise, self._usual_fixed_seconds = self._noise.level(), median(fixed or [0.0])

    def keep(self, stayed: Container[str], pool_of: Mapping[str, str]) -> None:
        """Forgets the endpoints that have not stayed, and each pair whose two ends are no longer in one pool."""
        self.pairs = {(p, d): h for (p, d), h in self.pairs.items() if p in pool_of and pool_of[p] == pool_of.get(d)}
        self.peer_slots = {name: used for name, used in self.peer_slots.items() if name in stayed}
