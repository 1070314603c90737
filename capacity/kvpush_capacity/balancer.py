"""Chooses an engine for each whole request, as vllm-router 0.1.17 does with its default settings. It does no I/O.

It is the unsplit baseline, both in the simulator and in `kvpush bench`.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import partial
from itertools import takewhile
from typing import Generic, TypeVar

from kvpush_capacity.traces.requests import TracedRequest

# Of `cache_aware`: the share of a prompt that must match, and the difference and ratio of load that overrule a match.
LEAST_MATCH, IMBALANCE_REQUESTS, IMBALANCE_RATIO = 0.3, 64, 1.5
E = TypeVar("E")


class Policy(StrEnum):
    """The values are vllm-router's."""

    ROUND_ROBIN = "round_robin"
    POWER_OF_TWO = "power_of_two"
    CACHE_AWARE = "cache_aware"
    STICKY = "sticky_least_loaded"  # keeps each session on one engine. Here any other request is cache-aware


class Balancer(Generic[E]):
    def __init__(self, policy: Policy, engines: Sequence[E], seed: int, gpus: Mapping[E, float] | None = None) -> None:
        """With `gpus`, an engine gets work in proportion to its own. The real one knows no sizes."""
        self._gpus = gpus or dict.fromkeys(engines, 1)
        self._policy, self._engines, self._chance = policy, list(engines), random.Random(seed)
        self._open, self._sessions = Counter[E](), Counter[E]()
        self._homes: dict[str, E] = {}  # by session
        self._sent: defaultdict[E, set[int]] = defaultdict(set)  # spans. Unlike the real one, it forgets none

    def take(self, traced: TracedRequest) -> E:
        """The request counts as open on that engine until it is released."""
        engine = self._choose(traced)
        self._open[engine] += 1
        return engine

    def release(self, engine: E) -> None:
        self._open[engine] -= 1

    def _choose(self, traced: TracedRequest) -> E:
        shuffled = self._chance.sample(self._engines, len(self._engines))
        match self._policy:
            case Policy.ROUND_ROBIN:
                self._engines.append(self._engines.pop(0))
                return self._engines[-1]
            case Policy.POWER_OF_TWO:
                return min(shuffled[:2], key=self._open.__getitem__)
            case Policy.STICKY if traced.session:
                if traced.session not in self._homes:
                    self._homes[traced.session] = home = min(shuffled, key=partial(self._for_a_gpu, self._sessions))
                    self._sessions[home] += 1
                return self._homes[traced.session]
            case _:
                engine = min(self._best_matches(traced, shuffled), key=partial(self._for_a_gpu, self._open))
                self._sent[engine].update(span.id for span in traced.spans)
                return engine

    def _for_a_gpu(self, counts: Counter[E], engine: E) -> float:
        return (counts[engine] + 1) / self._gpus[engine]

    def _best_matches(self, traced: TracedRequest, engines: list[E]) -> list[E]:
        def matched(engine: E) -> int:
            return sum(span.tokens for span in takewhile(lambda span: span.id in self._sent[engine], traced.spans))

        loads, matches = [self._open[each] for each in engines], {each: matched(each) for each in engines}
        is_uneven = max(loads) - min(loads) > IMBALANCE_REQUESTS and max(loads) > IMBALANCE_RATIO * min(loads)
        if is_uneven or (best := max(matches.values())) <= LEAST_MATCH * traced.prompt_tokens:
            return engines
        return [each for each in engines if matches[each] == best]
