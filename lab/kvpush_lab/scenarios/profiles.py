"""Fits each hardware profile to measured runs, and reports its error on runs that were held out of the fit."""

from pathlib import Path
from statistics import fmean

from kvpush_lab.hardware.fit import fit, held_out_errors, read_runs
from kvpush_lab.hardware.profiles import DEPLOYMENTS, FITTED
from kvpush_lab.progress import step
from kvpush_lab.scenarios.verdict import Verdict

INVARIANTS = {"worst_mean_tpot_error": ("<=", 0.1), "stale_profiles": ("==", 0)}


def profiles(path: Path) -> Verdict:
    figures, means, stale = dict[str, object](), [], 0
    for profile, runs in {each: read_runs(path, DEPLOYMENTS[each]) for each in DEPLOYMENTS}.items():
        with step(f"Fit {DEPLOYMENTS[profile].model}, and simulate its {len(runs)} runs"):
            costs, errors = fit(DEPLOYMENTS[profile], runs), held_out_errors(DEPLOYMENTS[profile], runs)
        means.append(round(fmean(errors), 3))
        stale += costs != FITTED.get(profile)
        figures[profile] = {
            "runs": len(runs),
            "fitted": costs,
            "mean_tpot_error": means[-1],
            "worst_tpot_error": round(max(errors), 3),
        }
    return Verdict(figures | {"worst_mean_tpot_error": max(means), "stale_profiles": stale}, INVARIANTS)
