"""Simulates a day with the real scheduler and autoscaler, and compares its cost with what hindsight would allow."""

import math

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import System
from kvpush_capacity.traces.requests import Trace
from kvpush_lab.flaps import count_flaps
from kvpush_lab.progress import step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.simulator.day import Day, arrivals, autoscaled_spec, serve_autoscaled
from kvpush_lab.simulator.hindsight import engines_for_one_a_second, full_rate, measure_table
from kvpush_operator.api.autoscaling import MOST_REPLICAS

OBJECTIVES, START_SECONDS, SHARE = Objectives(), 240, 0.95
PEAK_LOAD = 0.75  # of what the engines could serve if they were never idle. The peak then needs about all of them
TARGETS = {"met": (">=", SHARE), "gpu_hours_vs_fixed": ("<=", 0.7), "gpu_hours_vs_foresight": ("<=", 1.2)}


def day(lengths: Trace, engines: int, hours: float, seed: int) -> Verdict:
    rates = Day(3600 * hours, PEAK_LOAD * full_rate(lengths, engines), seed).rates()
    prefills, decodes = (math.ceil(each * rates[0] / PEAK_LOAD) for each in engines_for_one_a_second(lengths))
    with step(f"Serve a day of {hours:g} hours, with a peak of {rates.max():.0f} requests a second"):
        spec, first = autoscaled_spec(OBJECTIVES, MOST_REPLICAS), System(prefills, decodes, OBJECTIVES)
        ours = serve_autoscaled(spec, first, arrivals(rates.tolist(), lengths, seed), START_SECONDS)
    with step("Measure fleets of fixed sizes"):
        table = measure_table(lengths, [engines // share for share in (8, 4, 2, 1)], OBJECTIVES)
    fixed, foresight = table.fixed_engines(rates, ours.met), table.foreseeing_engines(rates, SHARE, START_SECONDS)
    figures: dict[str, object] = {
        "requests": ours.requests,
        "met": round(ours.met, 4),
        "failed_requests": ours.failed,
        "mean_engines": round(ours.mean_engines, 1),
        "fixed_engines": fixed,
        "fixed_engines_for_95_percent": table.fixed_engines(rates, SHARE),
        "mean_engines_with_foresight": round(foresight, 1),
        "gpu_hours_vs_fixed": round(ours.mean_engines / fixed, 3),
        "gpu_hours_vs_foresight": round(ours.mean_engines / foresight, 3),
        "changes": len(ours.changes),
        "flaps": count_flaps(ours.changes, 2 * START_SECONDS),
    }
    return Verdict(figures, targets=TARGETS)
