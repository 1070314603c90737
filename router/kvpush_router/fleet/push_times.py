"""Reacts to the push times in prefill's answers, without waiting for the plan.

One very slow push, ended or not, makes the router step aside from its pair, and probe it at once. A good push brings it
back. That is cheap to get wrong, so it needs little evidence, and the probes give the operator the evidence that a new
plan needs. In the same way, one good push on a pair that the plan calls slow brings the next probe at once.

A push is compared with the latest pushes of its own size on other pairs. So a busy host, which slows all, blames none.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high

from kvpush_common.plan import PairState
from kvpush_connector.contract import PushTime
from kvpush_router.fleet.endpoint import Endpoint, PairingGroup
from kvpush_router.fleet.pair_health import PairHealth
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.snapshot import Snapshot

MUCH_SLOWER, MUCH_FASTER = 3, 0.6  # than the plan expects
WORTH_AVOIDING_SECONDS = 0.02
ASIDE_SECONDS = 10  # unless another slow push renews it
MOST_PROBES_IN_A_ROW = 4
PAIRS_TO_COMPARE = 9


class PushTimes:
    def __init__(self) -> None:
        # For each group and size, the latest seconds for a token on a few pairs, divided by their planned costs.
        self._rates: defaultdict[tuple[PairingGroup, int], dict[PairHealth, float]] = defaultdict(dict)
        self._snapshot: Snapshot | None = None

    def learn(self, snapshot: Snapshot, prefill: Endpoint, pushes: Sequence[PushTime], now: float) -> list[Pair]:
        """Returns the pairs that the router now steps aside from, and did not before."""
        self._forget_pairs_that_left(snapshot)
        row = snapshot.pairs_from.get(prefill) or snapshot.stand_ins.get(prefill, [])
        pairs, slow = {pair.decode.name: pair for pair in row}, []
        for push in pushes if snapshot.follows_latency else ():
            pair = pairs.get(push.peer)
            if pair and (not push.number or push.number > pair.health.push_number):
                was_aside = pair.health.slow_until > now
                self._judge(pair, push, now)
                slow += [pair] if pair.health.slow_until > now and not was_aside else []
        return slow

    def _forget_pairs_that_left(self, snapshot: Snapshot) -> None:
        """In a small fleet no newer push would displace theirs, and the pairs that remain would be held to them."""
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            present = {pair.health for pair in (*snapshot.pairs(), *snapshot.stand_in_pairs())}
            kept = {key: {h: rate for h, rate in each.items() if h in present} for key, each in self._rates.items()}
            self._rates = defaultdict(dict, {key: rates for key, rates in kept.items() if rates})

    def _judge(self, pair: Pair, push: PushTime, now: float) -> None:
        health, rates = pair.health, self._rates[pair.prefill.pairing_group, push.tokens.bit_length()]
        others = [rate for other, rate in rates.items() if other is not health]
        expected = median_high(others) * pair.cost * push.tokens if others else push.seconds
        is_slow = push.seconds > max(MUCH_SLOWER * expected, expected + WORTH_AVOIDING_SECONDS)
        if push.number:
            has_healed = pair.state is PairState.SLOW and push.seconds < MUCH_FASTER * expected
            health.surprises = health.surprises + 1 if is_slow or has_healed else 0
            health.wants_probe = 0 < health.surprises <= MOST_PROBES_IN_A_ROW
            health.push_number, health.measured_at, health.slow_until = push.number, now, 0.0
            rates.pop(health, None)
            if pair.state is PairState.OK and pair.cost:
                rates[health] = push.seconds / push.tokens / pair.cost
            if len(rates) > PAIRS_TO_COMPARE:
                del rates[next(iter(rates))]
        elif is_slow and health.slow_until <= now:
            health.wants_probe = True
        if is_slow:
            health.slow_until, health.seconds_per_token = now + ASIDE_SECONDS, push.seconds / push.tokens
