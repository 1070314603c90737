"""The pairing loop on simulated fleets, against a solver that knows the true costs."""

import gc
from dataclasses import replace
from functools import partial
from multiprocessing import Pool
from statistics import mean

from kvpush_common.plan import CONFIG_MAP_KEY
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.simulator.pairing import Network, Simulation, Tally

PLAN_MILLISECONDS = {8: 100, 64: 100, 256: 1000}
ROUGH = Network(layer_costs=(1, 1.3, 1.6, 2), bad_links=0.05, bad_node=True, churn_seconds=60)
ROUGH_FLEETS = {"": ROUGH, "_with_mild_links": replace(ROUGH, bad_link_cost=2)}
LEARNING_SECONDS, MEASURED_SECONDS = 120, 600


def pairing_at_scale(seeds: int) -> Verdict:
    """Each figure is the worst of the seeds."""
    figures: dict[str, object] = {"simulated": True, "seeds": seeds}
    bounds: dict[str, tuple[str, float]] = {}
    with Pool() as processes:  # unlike an executor, it ends its workers when the run is stopped
        for size, milliseconds in PLAN_MILLISECONDS.items():
            with step(f"Simulate {size} by {size} engines"):
                runs = processes.map(partial(simulate, size), range(1, seeds + 1))
            most = {"changes_on_even_links": 1, "slowest_plan_ms": milliseconds, "plan_kib": 1000}
            for name in runs[0]:
                console.print(f"{name}_{size}, by seed:", *(run[name] for run in runs))
                figures[f"{name}_{size}"] = max(run[name] for run in runs)
                bounds[f"{name}_{size}"] = "<=", most.get(name, 1.05)
    timed = {name: bound for name, bound in bounds.items() if name.startswith("slowest_plan_ms")}
    return Verdict(figures, {name: bound for name, bound in bounds.items() if name not in timed}, timed)


def simulate(size: int, seed: int) -> dict[str, float]:
    gc.freeze()  # as the operator does
    even, figures = Simulation(size, Network(), seed=seed), {}
    even.run(MEASURED_SECONDS)
    slowest = max(even.plan_seconds)
    for suffix, network in ROUGH_FLEETS.items():
        rough = Simulation(size, network, seed=seed)
        rough.run(LEARNING_SECONDS)
        rough.tally = Tally()
        rough.run(MEASURED_SECONDS)
        slowest = max(slowest, *rough.plan_seconds)
        figures[f"plan_cost_vs_best{suffix}"] = round(mean(rough.tally.plans_vs_best), 3)
        # Routers may leave the weights for a quieter peer, and so beat a solver that is held to fair shares.
        figures[f"push_time_vs_best{suffix}"] = round(rough.tally.seconds / rough.tally.best_seconds, 3)
    return figures | {
        "changes_on_even_links": even.planner.plan.version - 1,  # after the first plan
        "slowest_plan_ms": round(1e3 * slowest),
        "plan_kib": len(rough.planner.plan.to_config_map_data()[CONFIG_MAP_KEY]) // 1024,
    }
