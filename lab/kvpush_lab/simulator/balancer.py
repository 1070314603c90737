"""A model of vllm-router 0.1.17 with its default settings, in front of engines that each serve whole requests."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from enum import StrEnum
from itertools import takewhile

from kvpush_lab.goodput import Served
from kvpush_lab.simulator.client import Client
from kvpush_lab.simulator.engine import Engine
from kvpush_lab.simulator.events import Events
from kvpush_lab.simulator.jobs import Job
from kvpush_lab.traces.requests import TracedRequest

# Of `cache_aware`: the share of a prompt that must match, and the difference and ratio of load that overrule a match.
LEAST_MATCH, IMBALANCE_REQUESTS, IMBALANCE_RATIO = 0.3, 64, 1.5


class Policy(StrEnum):
    """The values are vllm-router's."""

    ROUND_ROBIN = "round_robin"
    POWER_OF_TWO = "power_of_two"
    CACHE_AWARE = "cache_aware"
    STICKY = "sticky_least_loaded"  # keeps each session on one engine


class Balancer:
    def __init__(self, policy: Policy, events: Events, seed: int) -> None:
        self._policy, self._events, self._chance = policy, events, random.Random(seed)
        self._engines: list[Engine] = []
        self._open, self._sessions = Counter[Engine](), Counter[Engine]()
        self._homes: dict[str, Engine] = {}  # by session
        self._sent: defaultdict[Engine, set[int]] = defaultdict(set)  # spans. Unlike the real one, it forgets none

    def set_engines(self, engines: Collection[Engine]) -> None:
        self._engines = list(engines)

    def serve(self, traced: TracedRequest, number: int, on_end: Callable[[Served], None]) -> None:
        def end(served: Served) -> None:
            self._open[engine] -= 1
            on_end(served)

        engine = self._choose(traced)
        self._open[engine] += 1
        engine.submit(Job(traced, Client(self._events, self._events.now, end).on_token))

    def _choose(self, traced: TracedRequest) -> Engine:
        shuffled = self._chance.sample(self._engines, len(self._engines))
        match self._policy:
            case Policy.ROUND_ROBIN:
                self._engines.append(self._engines.pop(0))
                return self._engines[-1]
            case Policy.POWER_OF_TWO:
                return min(shuffled[:2], key=self._open.__getitem__)
            case Policy.CACHE_AWARE:
                engine = min(self._best_matches(traced, shuffled), key=self._open.__getitem__)
                self._sent[engine].update(span.id for span in traced.spans)
                return engine
            case Policy.STICKY:
                engine = self._homes.get(traced.session) or min(shuffled, key=self._sessions.__getitem__)
                if traced.session and traced.session not in self._homes:
                    self._homes[traced.session] = engine
                    self._sessions[engine] += 1
                return engine

    def _best_matches(self, traced: TracedRequest, engines: list[Engine]) -> list[Engine]:
        def matched(engine: Engine) -> int:
            return sum(span.tokens for span in takewhile(lambda span: span.id in self._sent[engine], traced.spans))

        loads, matches = [self._open[each] for each in engines], {each: matched(each) for each in engines}
        is_uneven = max(loads) - min(loads) > IMBALANCE_REQUESTS and max(loads) > IMBALANCE_RATIO * min(loads)
        if is_uneven or (best := max(matches.values())) <= LEAST_MATCH * traced.prompt_tokens:
            return engines
        return [each for each in engines if matches[each] == best]
