"""The pairing loop on simulated fleets, against a solver that knows the true costs."""

import gc
from statistics import mean

from kvpush_common.plan import CONFIG_MAP_KEY
from kvpush_lab.progress import step
from kvpush_lab.scenarios.stage import Verdict
from kvpush_lab.simulation import Network, Simulation, Tally

PLAN_MILLISECONDS = {8: 100, 64: 100, 256: 1000}
ROUGH = Network(layer_costs=(1, 1.3, 1.6, 2), bad_links=0.05, bad_node=True, churn_seconds=60)
LEARNING_SECONDS, MEASURED_SECONDS = 120, 600


def pairing_at_scale() -> Verdict:
    gc.freeze()  # as the operator does
    figures: dict[str, object] = {"simulated": True}
    targets: dict[str, tuple[str, float]] = {}
    for size, milliseconds in PLAN_MILLISECONDS.items():
        with step(f"Simulate {size} by {size} engines"):
            rough, even = Simulation(size, ROUGH), Simulation(size, Network())
            rough.run(LEARNING_SECONDS)
            rough.tally = Tally()
            rough.run(MEASURED_SECONDS)
            even.run(MEASURED_SECONDS)
        results = {
            # Routers may leave the weights for a quieter peer, and so beat a solver that is held to fair shares.
            "plan_cost_vs_best": (round(mean(rough.tally.plans_vs_best), 3), 1.05),
            "push_time_vs_best": (round(rough.tally.seconds / rough.tally.best_seconds, 3), 1.05),
            "changes_on_even_links": (even.planner.plan.version - 1, 1),  # after the first plan
            "slowest_plan_ms": (round(1e3 * max(*rough.plan_seconds, *even.plan_seconds)), milliseconds),
            "plan_kib": (len(rough.planner.plan.to_config_map_data()[CONFIG_MAP_KEY]) // 1024, 1000),
        }
        for name, (figure, most) in results.items():
            figures[f"{name}_{size}"], targets[f"{name}_{size}"] = figure, ("<=", most)
    return Verdict(figures, targets)
