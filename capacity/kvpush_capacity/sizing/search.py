"""Searches the layouts for the cheapest that serves a rate.

Layouts come in *families*, which keep their kinds of engine and their share of prefill at any size. Arithmetic picks
the likeliest few, and each is simulated until its fewest engines are known. The best split one is then tried with a
prefill engine more, and with one fewer.

A large fleet would take minutes. So a small one of the same family stands for it, and its rate is multiplied. That errs
on the safe side, since a larger fleet evens out its bursts better.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.sizing.arithmetic import Arithmetic
from kvpush_capacity.sizing.kinds import Kind
from kvpush_capacity.sizing.prediction import ENOUGH_REQUESTS, MOST_ENDPOINT_SECONDS, Layout, Prediction, Predictor
from kvpush_connector.contract import Role

HEADROOM = 1.1  # over the rate that is asked for, since a prediction has an error
WORTH_SPLITTING = 1.03  # times the rate of as many GPUs unsplit
FEWEST_SIMULATED, MOST_SIMULATED = 3, 8  # engines
WORTH_TRYING = 0.7  # of the best kind's rate for each GPU, by arithmetic


@dataclass(frozen=True)
class Family:
    prefill: Kind
    decode: Kind
    prefill_share: float  # of the engines
    guess: float  # at the rate for each engine

    def layout(self, engines: int) -> Layout:
        prefills = min(max(1, round(self.prefill_share * engines)), engines - 1) if self.prefill_share else 0
        return Layout(self.prefill, prefills, self.decode, engines - prefills)


@dataclass(frozen=True)
class Search:
    predictor: Predictor
    rate: float

    def cheapest_of(self, family: Family) -> Prediction:
        """Its rate is 0 if no number of engines meets the objectives."""
        wanted, guess = HEADROOM * self.rate, family.guess
        largest = self._most_simulated(family)
        low, high, best = 1 + bool(family.prefill_share), largest, None
        while low <= high and not (best and math.ceil(wanted / guess) >= best.layout.engines):
            engines = min(max(low, math.ceil(wanted / guess)), high)
            last = self.predictor.predict(family.layout(engines), guess * engines)
            if not last.rate:
                return last
            guess = last.rate / engines
            if last.rate >= wanted:
                best, high = last, engines - 1
            else:
                low = engines + 1
        if best:
            return best
        small, factor = last.layout, wanted / last.rate  # each role grows by that much, since either may be the limit
        layout = replace(small, prefills=math.ceil(factor * small.prefills), decodes=math.ceil(factor * small.decodes))
        grown = min(layout.decodes / small.decodes, layout.prefills / small.prefills if small.prefills else math.inf)
        return replace(last, layout=layout, rate=last.rate * grown)

    def _most_simulated(self, family: Family) -> int:
        requests = family.guess * (seconds := self.predictor.seconds(family.guess * FEWEST_SIMULATED))
        most = min(
            min(MOST_SIMULATED, MOST_ENDPOINT_SECONDS / seconds) / family.decode.endpoints, ENOUGH_REQUESTS / requests
        )
        return max(FEWEST_SIMULATED if family.decode.endpoints == 1 else 2, int(most))


Map = Callable[[Callable[[Family], Prediction], Sequence[Family]], Iterable[Prediction]]


def find_layouts(
    search: Search, kinds: Mapping[Role, Sequence[Kind]], can_pair: Callable[[Kind, Kind], bool], map_: Map = map
) -> list[Prediction]:
    """Returns the best first. `map_` may spread the work over processes."""
    families = _likely_families(Arithmetic(search.predictor.load, search.predictor.objectives), kinds, can_pair)
    found = [each for each in map_(search.cheapest_of, families) if each.rate]
    if splits := [each for each in found if each.layout.prefills]:
        found += [each for each in map_(search.cheapest_of, _neighbours(min(splits, key=_cost))) if each.rate]
    if not found:
        raise CapacityError("no layout meets the objectives, even when it is nearly idle. Loosen them")
    return list({each.layout: each for each in sorted(found, key=_cost)}.values())


def _cost(it: Prediction) -> tuple[int, float]:
    return it.layout.gpus, -it.rate / (WORTH_SPLITTING if it.layout.prefills else 1)


def _neighbours(best: Prediction) -> list[Family]:
    it = best.simulated
    counts = (each for each in (it.prefills - 1, it.prefills + 1) if 0 < each < it.engines)
    return [Family(it.prefill, it.decode, each / it.engines, best.rate / best.layout.engines) for each in counts]


def _likely_families(
    arithmetic: Arithmetic, kinds: Mapping[Role, Sequence[Kind]], can_pair: Callable[[Kind, Kind], bool]
) -> list[Family]:
    """The two best unsplit, the best split, and the best split whose roles have one size."""
    prompts = {each: each.endpoints * arithmetic.prompts(each.hardware) for each in kinds[Role.PREFILL]}
    answers = {each: each.endpoints * arithmetic.answers(each.hardware) for each in kinds[Role.DECODE]}
    if not any(answers.values()):
        raise CapacityError("no engine makes tokens as quickly as the objective asks, even with one stream. Loosen it")
    if not any(prompts.values()):
        raise CapacityError(
            "over a tenth of the prompts take longer than the first token's objective, even alone. Loosen it"
        )
    unsplit = [Family(it, it, 0, it.endpoints * arithmetic.whole_requests(it.hardware)) for it in answers]
    split = [
        Family(p, d, answers[d] / (prompts[p] + answers[d]), prompts[p] * answers[d] / (prompts[p] + answers[d]))
        for p, d in product(prompts, answers)
        if prompts[p] and answers[d] and can_pair(p, d)
    ]

    def rate_for_a_gpu(it: Family) -> float:
        return it.guess / (it.prefill_share * it.prefill.gpus + (1 - it.prefill_share) * it.decode.gpus)

    def best(families: Iterable[Family], count: int) -> list[Family]:
        ranked = sorted((each for each in families if each.guess), key=rate_for_a_gpu, reverse=True)
        return [each for each in ranked[:count] if rate_for_a_gpu(each) >= WORTH_TRYING * rate_for_a_gpu(ranked[0])]

    even = (each for each in split if each.prefill.tensor == each.decode.tensor)
    return list(dict.fromkeys([*best(split, 1), *best(even, 1), *best(unsplit, 2)]))
