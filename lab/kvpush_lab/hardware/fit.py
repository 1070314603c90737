"""Fits a profile's step times to measured runs of unsplit vLLM, and checks it on runs that the fit has not seen.

In a run, a fixed number of clients each send one request after another. The fit uses a formula for such a run's mean
TPOT. The check does not: it replays the run in the simulator, and so tests the simulated engine too.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.optimize import lsq_linear

from kvpush_capacity.balancer import Policy
from kvpush_capacity.hardware import Hardware
from kvpush_capacity.simulator.fleet import Unsplit, simulate
from kvpush_capacity.step_cost import StepCost, attention_pairs
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_lab.errors import LabError
from kvpush_lab.hardware.profiles import Deployment

FOLDS = 3
LEAST_RUNS = 8
WAVES = 3  # of requests in a simulated run. Only the middle one is timed, as it has others before it and after it


@dataclass(frozen=True, order=True)
class MeasuredRun:
    prompt_tokens: int
    answer_tokens: int
    clients: int
    tpot_seconds: float = field(compare=False)


def read_runs(path: Path, deployment: Deployment) -> list[MeasuredRun]:
    """Reads AIConfigurator's CSV. It lists some runs twice, and a copy would leak a held-out run into the fit."""
    wanted = deployment.model, deployment.precision, deployment.gpu.name, str(deployment.gpus)
    try:
        runs = {
            MeasuredRun(int(row["isl"]), int(row["osl"]), int(row["batch_size"]), float(row["silicon_tpot_ms"]) / 1e3)
            for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
            if (row["model_path"], row["precision"], row["system"], row["tp_size"]) == wanted
        }
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise LabError(f"{path} is not in the format of AIConfigurator's silicon_sample.csv: {why}") from error
    if len(runs) < LEAST_RUNS:
        raise LabError(f"{path} has {len(runs)} runs of {' '.join(filter(None, wanted))}, and a fit needs {LEAST_RUNS}")
    return sorted(runs)


def fit(deployment: Deployment, runs: Sequence[MeasuredRun]) -> tuple[float, ...]:
    """Returns the arguments of `Deployment.step_cost` that give the least relative error.

    The formula does not hold for a run whose requests cannot all be in the cache at once, so those are left out.
    """
    runs = [run for run in runs if fits_cache(run, deployment.hardware(StepCost(0, 0)))]
    count = 4 if deployment.routed_share < 1 else 3

    def shares_of_measured(costs: Sequence[float]) -> list[float]:
        return [mean_tpot(deployment.step_cost(*costs), run) / run.tpot_seconds for run in runs]

    # TPOT is linear in the costs, so each column is what one cost of 1 adds to the known part.
    known = np.array(shares_of_measured([0] * count))
    columns = np.array([shares_of_measured(unit) - known for unit in np.eye(count).tolist()]).T
    scales, least = columns.mean(axis=0), np.array([0, 0, deployment.least_per_context_token, 0][:count])
    costs = lsq_linear(columns / scales, 1 - known, bounds=(least * scales, np.inf), method="bvls").x / scales
    return tuple(float(f"{cost:.3g}") for cost in costs)


def fits_cache(run: MeasuredRun, hardware: Hardware) -> bool:
    return run.clients * (run.prompt_tokens + run.answer_tokens) < hardware.cache_tokens


def held_out_errors(deployment: Deployment, runs: Sequence[MeasuredRun]) -> list[float]:
    """Returns each run's relative error of TPOT, under a fit to the two thirds of the runs that it is not among."""
    errors = []
    for fold in range(FOLDS):
        others = [run for number, run in enumerate(runs) if number % FOLDS != fold]
        hardware = deployment.hardware(deployment.step_cost(*fit(deployment, others)))
        errors += [abs(simulated_tpot(hardware, run) / run.tpot_seconds - 1) for run in runs[fold::FOLDS]]
    return errors


def simulated_tpot(hardware: Hardware, run: MeasuredRun) -> float:
    """The clients start one after another. Started together, they would share their prompts' steps for ever."""
    gap = mean_tpot(hardware.step, run) * run.answer_tokens / run.clients
    trace = [
        TracedRequest(client * gap, run.prompt_tokens, run.answer_tokens, pause=0 if wave else None)
        for client in range(run.clients)
        for wave in range(WAVES)
    ]
    served = simulate(Unsplit(1, Policy.ROUND_ROBIN), trace, hardware).served
    return fmean(each.tpot for each in served[WAVES // 2 :: WAVES])


def mean_tpot(step: StepCost, run: MeasuredRun) -> float:
    """Every step has a token for each client. During one answer, each other client's prompt is computed once."""
    context = run.clients * (run.prompt_tokens + run.answer_tokens / 2)
    prompt_seconds = (step.per_token + step.per_context_token) * run.prompt_tokens
    prompt_seconds += step.per_attention_pair * attention_pairs(0, run.prompt_tokens)
    return step.mean_seconds(run.clients, context, context) + (run.clients - 1) * prompt_seconds / run.answer_tokens
