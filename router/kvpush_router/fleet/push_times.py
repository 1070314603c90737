"""Reacts to the push times in prefill's answers, without waiting for the plan.

A push is compared with the latest pushes of its own size on other pairs, as a ratio. So a fast fabric is judged like a
slow one, and a busy host, which slows all pushes, blames none.

Each slow push adds to the evidence against its pair, and each good one takes some away. With enough, the router steps
aside from the pair and probes it, and then a good push brings it back. That is cheap to get wrong, so one very slow
push is enough while pushes are few. Among many there are always some outliers, whose probes would use up the budget, so
a busier fleet needs more evidence.

The probes give the operator the evidence that a new plan needs. In the same way, one good push on a pair that the plan
calls slow brings the next probe early.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high

from kvpush_common.plan import PairState
from kvpush_connector.transfer_params import PushTime
from kvpush_router.fleet.endpoint import Endpoint, PairingGroup
from kvpush_router.fleet.pair_health import PairHealth
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.snapshot import Snapshot

MUCH_SLOWER, SLOWER, MUCH_FASTER = 3, 2, 0.6  # than the plan expects
FEW_PUSHES = 50  # in `ASIDE_SECONDS`. Up to that, one very slow push is enough evidence
MORE_PUSHES = 10  # times as many need one more
HEARING_SECONDS = 0.02  # that prefill may take to hear from its ranks that a write has ended
ASIDE_SECONDS = 10  # unless another slow push renews it
MOST_PROBES_IN_A_ROW = 4
PAIRS_TO_COMPARE = 9


class PushTimes:
    def __init__(self) -> None:
        # For each group and size, the latest seconds for a token on a few pairs, divided by their planned costs.
        self._rates: defaultdict[tuple[PairingGroup, int], dict[PairHealth, float]] = defaultdict(dict)
        self._snapshot: Snapshot | None = None
        self._recent_pushes, self._counted_at = 0.0, -math.inf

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
        expected = median_high(others or [0.0]) * pair.cost * push.tokens or push.seconds
        slowdown, was_aside = push.seconds / expected, health.slow_until > now
        if push.number:
            needed = self._count_push(now)
            health.evidence = min(needed, max(0.0, health.evidence + _evidence(slowdown)))
            is_slow = slowdown > SLOWER and (was_aside or health.evidence >= needed)
            has_healed = pair.state is PairState.SLOW and slowdown < MUCH_FASTER
            health.surprises = health.surprises + 1 if is_slow or has_healed else 0
            health.wants_probe = 0 < health.surprises <= MOST_PROBES_IN_A_ROW
            health.push_number, health.measured_at, health.slow_until = push.number, now, 0.0
            rates.pop(health, None)
            if pair.state is PairState.OK and pair.cost:
                rates[health] = push.seconds / push.tokens / pair.cost
            if len(rates) > PAIRS_TO_COMPARE:
                del rates[next(iter(rates))]
        else:
            # It may never end, so there is no waiting for more evidence. It may also have ended, unheard of so far.
            is_slow = slowdown > MUCH_SLOWER and push.seconds > expected + HEARING_SECONDS
            health.wants_probe |= is_slow and not was_aside
        if is_slow:
            health.slow_until, health.slowdown = now + ASIDE_SECONDS, slowdown

    def _count_push(self, now: float) -> float:
        """Returns the evidence that it now takes to step aside."""
        self._recent_pushes = 1 + self._recent_pushes * math.exp(min(0.0, self._counted_at - now) / ASIDE_SECONDS)
        self._counted_at = now
        return 1 + max(0.0, math.log(self._recent_pushes / FEW_PUSHES, MORE_PUSHES))


def _evidence(slowdown: float) -> float:
    """A push that is `MUCH_SLOWER` gives 1. None gives more, since an outlier can be of any size."""
    return min(1.0, math.log(max(slowdown, 1) / SLOWER, MUCH_SLOWER / SLOWER))
