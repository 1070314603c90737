"""Simulates kvpush against the best unsplit serving, on real hardware's profiles and at the public traces' full size.

Every system has the same four engines. Each rate is one at which the best unsplit system begins to miss the objectives,
since all systems look alike on an idle fleet.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import Pool
from pathlib import Path
from statistics import fmean

from rich.table import Table

from kvpush_lab.goodput import Objectives, summarise
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.simulator.balancer import Policy
from kvpush_lab.simulator.fleet import System, Unsplit, simulate
from kvpush_lab.traces.files import some_requests, some_sessions
from kvpush_lab.traces.requests import Trace, at_rate
from kvpush_lab.traces.sessions import trace_of
from kvpush_lab.traces.synthetic import Workload

ENGINES, REQUESTS, SESSIONS, MOST_TURNS = 4, 5000, 100, 30
DEFAULTS, FIXED_SPLITS = System(2, 2), [System(prefills, ENGINES - prefills) for prefills in range(1, ENGINES)]
Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    profile: Profile
    load: str
    per_second: float  # requests, or for agents new sessions
    objectives: Objectives


CASES = (
    Case(Profile.SMALL, "chat", 26, Objectives(2, 0.04)),
    Case(Profile.SMALL, "code", 3, Objectives(2, 0.04)),
    Case(Profile.SMALL, "agents", 0.006, Objectives(10, 0.04)),
    Case(Profile.LARGE, "chat", 36, Objectives(2, 0.03)),
    Case(Profile.LARGE, "code", 4, Objectives(2, 0.03)),
    Case(Profile.LARGE, "agents", 0.025, Objectives(5, 0.03)),
    Case(Profile.MOE, "chat", 48, Objectives(1, 0.02)),
    Case(Profile.MOE, "code", 8, Objectives(1, 0.02)),
    Case(Profile.MOE, "agents", 0.5, Objectives(5, 0.02)),
)


def yardstick(
    profiles: Sequence[Profile], chat: Path | None, code: Path | None, agents: Path | None, seed: int
) -> Verdict:
    requests = {
        kind.value: some_requests(path, kind, 0, REQUESTS) for kind, path in zip(Workload, (chat, code), strict=True)
    }

    def trace_for(case: Case) -> Trace:
        if case.load in requests:
            return at_rate(requests[case.load], case.per_second)
        sessions = some_sessions(agents, SESSIONS, MOST_TURNS, case.profile.hardware.most_tokens)
        return trace_of(sessions, case.per_second)

    cases, figures = [case for case in CASES if case.profile in profiles], dict[str, object]()
    with Pool(min(len(cases), os.cpu_count() or 1)) as pool:
        results = [pool.apply_async(serve_on_every_system, (case, trace_for(case), seed)) for case in cases]
        for case, result in zip(cases, results, strict=True):
            with step(f"Simulate {case.load} on {case.profile}, at {case.per_second:g} a second"):
                by_system = result.get()
            _show(by_system)
            figures[f"{case.profile} {case.load}"] = _compare(case, by_system)
    return Verdict(figures)


def serve_on_every_system(case: Case, trace: Trace, seed: int) -> dict[System | Unsplit, Figures]:
    def serve(system: System | Unsplit) -> Figures:
        result = simulate(system, trace, case.profile.hardware, seed)
        summary, both = summarise(result.served, 0, case.objectives), zip(result.served, trace, strict=True)
        seconds = [it.ttft + it.tpot * (each.answer_tokens - 1) for it, each in both if it.has_answer]
        return {
            "met": summary.met,
            "median_ttft_ms": summary.median_ttft_ms,
            "p90_ttft_ms": summary.p90_ttft_ms,
            "median_tpot_ms": summary.median_tpot_ms,
            "mean_seconds": round(fmean(seconds), 2),
            "computed_share": round(result.computed_tokens / sum(each.prompt_tokens for each in trace), 4),
            "failed": summary.failed,
        }

    systems: list[System | Unsplit] = [*FIXED_SPLITS, System(2, 2, case.objectives)]
    systems += [Unsplit(ENGINES, policy) for policy in Policy]
    return {system: serve(system) for system in systems}


def _compare(case: Case, by_system: Mapping[System | Unsplit, Figures]) -> dict[str, object]:
    """The baseline for each figure is the unsplit policy that does best on that figure."""
    unsplit = [figures for system, figures in by_system.items() if isinstance(system, Unsplit)]

    def against_unsplit(ours: Figures) -> Figures:
        names = "median_ttft_ms", "p90_ttft_ms", "mean_seconds", "computed_share"
        return {f"{name}_vs_unsplit": round(ours[name] / min(each[name] for each in unsplit), 2) for name in names}

    ours = {"defaults": by_system[DEFAULTS], "with_objectives": by_system[System(2, 2, case.objectives)]}
    return {
        "best_unsplit_met": max(each["met"] for each in unsplit),
        "best_fixed_split_met": max(by_system[each]["met"] for each in FIXED_SPLITS),
        **{name: {"met": it["met"], "failed": it["failed"], **against_unsplit(it)} for name, it in ours.items()},
    }


def _show(by_system: Mapping[System | Unsplit, Figures]) -> None:
    table = Table("System", "Met", "TTFT ms", "p90", "TPOT ms", "Mean s", "Computed", "Failed")
    for system, figures in by_system.items():
        table.add_row(str(system), *(f"{value:g}" for value in figures.values()))
    console.print(table)
