"""Simulates kvpush against the best unsplit serving, for each load, hardware and size of fleet.

A *cell* is one of those at a light or a heavy rate. Both follow from the unsplit fleet's *capacity*, which is the rate
at which its best policy meets the objectives for 90% of the requests. The baseline for each figure is the policy that
does best on that figure. kvpush has half of the engines in each role, and two routers.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pool
from statistics import fmean, geometric_mean, median

import numpy as np

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.rate_search import GOOD_SHARE, RateSearch
from kvpush_capacity.simulator.fleet import System, Unsplit, simulate
from kvpush_capacity.traces.requests import Trace
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.progress import console
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.traces.loads import Files, Load, quickened, trace_for

FLEETS = 2, 8, 64
RATES = {"light": 0.4, "heavy": 1.1}  # of the capacity
PRECISION = 1.2  # of a search for a rate
# The objectives, and a first guess at one engine's capacity.
AIMS = {Profile.SMALL: Objectives(2, 0.04), Profile.LARGE: Objectives(2, 0.03), Profile.MOE: Objectives(1, 0.02)}
AGENTS_TTFT_SECONDS = {Profile.SMALL: 10, Profile.LARGE: 5, Profile.MOE: 5}
GUESSES = {Load.AGENTS: 0.02, Load.CHAT: 8, Load.CODE: 0.8, Load.SHORT: 40, Load.MIX: 6}
TARGETS = {
    "mean_latency_vs_unsplit": ("<=", 1.05),
    "p90_ttft_vs_unsplit": ("<=", 1.25),
    "p99_ttft_vs_unsplit": ("<=", 3),
    "rate_at_90_percent_met_vs_unsplit": (">=", 1.3),
    "worst_rate_vs_unsplit": (">=", 0.97),
}
Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    load: Load
    profile: Profile
    engines: int
    files: Files

    def __str__(self) -> str:
        return f"{self.load}, {self.profile}, {self.engines} engines"

    @property
    def objectives(self) -> Objectives:
        aims = AIMS[self.profile]
        return Objectives(AGENTS_TTFT_SECONDS[self.profile], aims.tpot_seconds) if self.load is Load.AGENTS else aims

    @property
    def baselines(self) -> list[Unsplit]:
        """The likeliest best comes first. Sticky sessions are nothing to a load that has none."""
        others = [Policy.CACHE_AWARE, Policy.POWER_OF_TWO, Policy.ROUND_ROBIN]
        return [Unsplit(self.engines, each) for each in [Policy.STICKY] * (self.load is Load.AGENTS) + others]

    def ours(self, objectives: Objectives | None) -> System:
        return System(self.engines // 2, self.engines - self.engines // 2, objectives)

    def serve(self, system: System | Unsplit, per_second: float) -> Figures:
        hardware = self.profile.hardware
        trace = quickened(trace_for(self.load, self.files, self.engines, hardware.most_tokens), per_second)
        return figures_of(simulate(system, trace, hardware).served, trace, self.objectives)

    def unsplit_capacity(self) -> float:
        search = RateSearch(GUESSES[self.load] * self.engines, 2, PRECISION)
        if not (rate := search.run(partial(self.best_met, systems=self.baselines))):
            assert search.failed
            return search.failed.rate  # no rate meets the objectives, so the lowest stands for it
        return rate

    def best_met(self, per_second: float, systems: Sequence[System | Unsplit]) -> float:
        """It stops at the first system that meets enough."""
        best = 0.0
        for system in systems:
            if (best := max(best, self.serve(system, per_second)["met"])) >= GOOD_SHARE:
                break
        return best


def figures_of(served: Sequence[Served], trace: Trace, objectives: Objectives) -> Figures:
    answered = [(it, each) for it, each in zip(served, trace, strict=True) if it.has_answer]
    p90, p99 = np.percentile([it.ttft for it, _ in answered], (90, 99)).tolist()
    return {
        "mean_latency": fmean(it.ttft + it.tpot * (each.answer_tokens - 1) for it, each in answered),
        "p90_ttft": p90,
        "p99_ttft": p99,
        "met": fmean(map(objectives.are_met, served)),
        "failed": len(served) - len(answered),
    }


def measure(case: Case) -> tuple[Case, Figures]:
    """Each of a cell's figures is the worse of the two rates."""
    theirs = case.unsplit_capacity()
    with_objectives = case.ours(case.objectives)
    ours = RateSearch(1.2 * theirs, 1.4, PRECISION).run(partial(case.best_met, systems=[with_objectives]))
    figures = {"unsplit_capacity": theirs, "rate_vs_unsplit": ours / theirs, "failed_requests": 0.0}
    for rate in (share * theirs for share in RATES.values()):
        unsplit = [case.serve(each, rate) for each in case.baselines]
        for system, names in ((case.ours(None), ("mean_latency", "p90_ttft")), (with_objectives, ("p99_ttft",))):
            served = case.serve(system, rate)
            figures["failed_requests"] += max(0, served["failed"] - min(each["failed"] for each in unsplit))
            for name in names:
                ratio = served[name] / min(each[name] for each in unsplit)
                figures[f"{name}_vs_unsplit"] = max(ratio, figures.get(f"{name}_vs_unsplit", 0))
    return case, {name: round(value, 3) for name, value in figures.items()}


def never_worse(loads: Sequence[Load], profiles: Sequence[Profile], fleets: Sequence[int], files: Files) -> Verdict:
    cases = [Case(load, profile, size, files) for size, load, profile in itertools.product(fleets, loads, profiles)]
    rows: dict[str, Figures] = {}
    with Pool() as pool:
        for case, figures in pool.imap(measure, cases):
            console.print(f"{case}: {figures}", markup=False, soft_wrap=True)
            rows[str(case)] = figures
    rates = [each["rate_vs_unsplit"] for each in rows.values()]
    summary = {name: max(each[name] for each in rows.values()) for name in list(TARGETS)[:3]} | {
        "rate_at_90_percent_met_vs_unsplit": round(geometric_mean(rates), 3),
        "worst_rate_vs_unsplit": min(rates),
        "median_rate_vs_unsplit": round(median(rates), 3),
        "failed_requests": sum(each["failed_requests"] for each in rows.values()),
    }
    return Verdict({**rows, **summary}, {"failed_requests": ("==", 0)}, TARGETS)
