"""What fleets that know the load beforehand would cost: one of a fixed size, and one that is always just large enough.

Both have the same routers and objectives as the autoscaled one. Their results come from a table of short, steady runs.
That favours them, since an overload that lasts does more harm, and the second pays nothing to drain an engine.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter1d

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import System, simulate
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_lab.hardware.profiles import PACED
from kvpush_lab.simulator.day import arrivals

LOADS = (0.4, 0.55, 0.7, 0.8, 0.9, 1.0, 1.2)  # as shares of `full_rate`
LOAD_FOR_SPLIT = 0.8  # at which the best split is chosen
WARM_SECONDS, LEAST_SECONDS, LEAST_REQUESTS = 15, 30, 1500  # of one run. Its warm-up does not count


def engines_for_one_a_second(lengths: Sequence[TracedRequest]) -> tuple[float, float]:
    """Returns the prefill and decode engines that one request a second keeps fully busy, by arithmetic alone."""
    step, prompts, answers = PACED.step, *np.array([(e.prompt_tokens, e.answer_tokens) for e in lengths]).T
    prefills = prompts.mean() * (step.per_token + step.fixed / PACED.chunk_tokens)
    share_of_cache = (prompts + answers / 2) / PACED.cache_tokens
    return prefills, (answers * (step.fixed * share_of_cache + step.per_token)).mean()


def full_rate(lengths: Sequence[TracedRequest], engines: int) -> float:
    return engines / sum(engines_for_one_a_second(lengths))


@dataclass(frozen=True)
class Table:
    """The share of requests that meet the objectives, for some sizes of fleet at each of `LOADS`."""

    sizes: Sequence[int]
    shares: NDArray[np.float64]
    rate_of_one: float

    def met(self, engines: int, rates: NDArray[np.float64]) -> NDArray[np.float64]:
        row = [np.interp(np.log(engines), np.log(self.sizes), column) for column in self.shares.T]
        loads = rates / (engines * self.rate_of_one)
        return np.asarray(np.interp(loads, LOADS, row) * np.minimum(1, LOADS[-1] / loads))

    def fixed_engines(self, rates: NDArray[np.float64], share: float) -> int:
        """The fewest that meet the objectives for that share of a day's requests."""
        counts = range(2, 4 * self.sizes[-1])
        return next((n for n in counts if np.average(self.met(n, rates), weights=rates) >= share), counts[-1])

    def foreseeing_engines(self, rates: NDArray[np.float64], share: float, start_seconds: int) -> float:
        """The mean engines of a fleet that meets that share in every second, and starts each engine just in time."""
        needed = np.full(len(rates), 4 * self.sizes[-1])
        for engines in reversed(range(2, 4 * self.sizes[-1])):
            needed[self.met(engines, rates) >= share] = engines
        return float(maximum_filter1d(needed, start_seconds + 1, origin=-((start_seconds + 1) // 2)).mean())


def measure_table(lengths: Sequence[TracedRequest], sizes: Sequence[int], objectives: Objectives) -> Table:
    @cache
    def met(engines: int, prefills: int, load: float) -> float:
        rate = load * full_rate(lengths, engines)
        seconds = WARM_SECONDS + max(LEAST_SECONDS, round(LEAST_REQUESTS / rate))
        trace = list(arrivals([rate] * seconds, lengths, seed=engines))
        served = simulate(System(prefills, engines - prefills, objectives), trace, PACED).served
        return float(
            np.mean([objectives.are_met(s) for s, t in zip(served, trace, strict=True) if t.at > WARM_SECONDS])
        )

    def row(engines: int) -> list[float]:
        for_prefill, for_decode = engines_for_one_a_second(lengths)
        even, step = round(engines * for_prefill / (for_prefill + for_decode)), max(1, engines // 20)
        splits = {min(engines - 1, max(1, even + change)) for change in (-step, 0, step)}
        prefills, shares = max(sorted(splits), key=lambda each: met(engines, each, LOAD_FOR_SPLIT)), list[float]()
        for load in reversed(LOADS):  # a lighter load does no worse, so it is not run once nearly all are on time
            shares.insert(0, shares[0] if shares and shares[0] > 0.995 else met(engines, prefills, load))
        return shares

    return Table(sizes, np.array([row(engines) for engines in sizes]), full_rate(lengths, 1))
