"""Four engines serve chat, then code, then chat again. kvpush moves the work, and its rivals cannot."""

from kvpush_lab.bench.contest import Run, best, contest, count_differences, fixed_splits
from kvpush_lab.errors import LabError
from kvpush_lab.goodput import Objectives
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.simulator.balancer import Policy
from kvpush_lab.simulator.fleet import expected_share
from kvpush_lab.traces.requests import Trace, fitted, in_turn

ENGINES, OBJECTIVES = 4, Objectives()
FIXED_SPLIT_MEETS = 0.7  # the middle of the range that the rate is chosen for
INVARIANTS = {
    **dict.fromkeys(("engine_restarts", "wrong_answers", "failed_requests"), ("==", 0)),
}
TARGETS = {
    "best_fixed_split_met": (">=", 0.6),
    "best_fixed_split_missed": (">=", 0.2),
    "goodput_vs_best_fixed_split": (">=", 1.25),
    "goodput_vs_unsplit": (">=", 1.25),
    "worst_single_trace_vs_best": (">=", 0.97),
    "worst_simulation_error": ("<=", 0.1),
}


def _phases(chat: Trace, code: Trace, per_second: float) -> list[Trace]:
    return [fitted(part, per_second) for part in (chat[: len(code)], code, chat[len(code) :])]


def choose_rate(chat: Trace, code: Trace) -> float:
    """Finds by simulation the rate at which the best fixed split meets the objectives for 70% of the requests."""
    low, high = 0.5, 12.0
    for _ in range(7):
        trace = in_turn(*_phases(chat, code, rate := (low + high) / 2))
        met = max(expected_share(each, trace, OBJECTIVES) for each in fixed_splits(ENGINES))
        low, high = (rate, high) if met > FIXED_SPLIT_MEETS else (low, rate)
    return round((low + high) / 2, 1)


def shifting_load(chat: Trace, code: Trace, per_second: float | None) -> Verdict:
    """`chat` must have twice as many requests as `code`."""
    with step("Choose the rate"):
        per_second = per_second or choose_rate(chat, code)
    phases = _phases(chat, code, per_second)
    traces = {"shifting": in_turn(*phases), "chat": phases[0], "code": phases[1]}
    ours, fixed, unsplit, split_runs, wrong = dict[str, Run](), dict[str, Run](), dict[str, Run](), list[Run](), 0
    with contest(ENGINES, OBJECTIVES) as it:
        for name, trace in traces.items():
            console.print(f"The {name} trace, at {per_second} requests a second")
            ours[name], *others = runs = [it.split(system, trace) for system in (it.ours, *it.fixed_splits)]
            fixed[name], unsplit[name] = best(others), best([it.unsplit(policy, trace) for policy in Policy])
            if unsplit[name].real.failed:
                raise LabError(f"{unsplit[name].name} failed requests, so their answers cannot be checked")
            wrong += sum(count_differences(run, unsplit[name]) for run in runs)
            split_runs += runs
        restarts = it.restarts()

    def ratio(name: str, *rivals: dict[str, Run]) -> float:
        return round(ours[name].real.met / max(1e-3, *(each[name].real.met for each in rivals)), 3)

    errors = [abs(run.simulated_met / max(1e-3, run.real.met) - 1) for run in split_runs]
    figures: dict[str, object] = {
        "requests_per_second": per_second,
        "met": ours["shifting"].real.met,
        "best_fixed_split": fixed["shifting"].name,
        "best_fixed_split_met": fixed["shifting"].real.met,
        "best_fixed_split_missed": round(1 - fixed["shifting"].real.met, 3),
        "best_unsplit": unsplit["shifting"].name,
        "goodput_vs_best_fixed_split": ratio("shifting", fixed),
        "goodput_vs_unsplit": ratio("shifting", unsplit),
        "worst_single_trace_vs_best": min(ratio(name, fixed, unsplit) for name in ("chat", "code")),
        "worst_simulation_error": round(max(errors), 3),
        "engine_restarts": restarts,
        "wrong_answers": wrong,
        "failed_requests": sum(run.real.failed for run in ours.values()),
    }
    return Verdict(figures, INVARIANTS, TARGETS)
