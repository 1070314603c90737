"""One link turns three times as slow, in simulated fleets with EFA's push times and 200 streams on each decode engine.

The figures mean what they do in `slow_link`. There a pair is avoided below 5% of requests, which is a fifth of its fair
share. A pair in a larger fleet never has 5%, so the fifth is what carries over.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass

from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.slow_link_figures import AVOIDED_SHARE, SETTLING_SECONDS, WINDOW_SECONDS
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.simulator.pairing import Network, Simulation, Tally, Traffic
from kvpush_operator.pairing.pool import Pair

EFA = Network(fixed_seconds=0.0001, seconds_per_token=0.0009 / 512)  # a probe takes 1 ms
CHAT = Traffic(streams=200, answer_seconds=10)  # 400 tokens at 25 ms, so 20 requests a second for each decode engine
REASONING = Traffic(streams=200, answer_seconds=50)  # 2,000 tokens, so 4 requests a second
SLOWDOWN, HEALTHY_SECONDS, SLOW_SECONDS = 3, 40, 40
AVOIDED_PART_OF_SHARE = 4 * AVOIDED_SHARE
SUMMED = ("false_alarms", "router_doubts_of_healthy_pairs", "requests")


@dataclass(frozen=True)
class Case:
    size: int
    traffic: Traffic


CASES = {
    "2": Case(2, CHAT),
    "8": Case(8, CHAT),
    "16": Case(16, CHAT),
    "2_reasoning": Case(2, REASONING),
    "8_reasoning": Case(8, REASONING),
}


def fast_links(seeds: int) -> Verdict:
    """Counts are totals over the seeds, and each other figure is the worst of them."""
    figures: dict[str, object] = {"simulated": True, "seeds": seeds}
    targets: dict[str, tuple[str, float]] = {}
    for suffix, case in CASES.items():
        with step(f"Simulate {case.size} by {case.size} engines, with answers of {case.traffic.answer_seconds} s"):
            runs = [simulate(case, seed) for seed in range(1, seeds + 1)]
        for name in runs[0]:
            by_seed = [run[name] for run in runs]
            console.print(f"{name}_{suffix}, by seed:", *by_seed)
            figures[f"{name}_{suffix}"] = sum(by_seed) if name in SUMMED else max(by_seed)
        targets |= {f"seconds_to_avoid_{suffix}": ("<=", 5), f"load_imbalance_{suffix}": ("<=", 1.2)}
    return Verdict(figures, {f"false_alarms_{suffix}": ("==", 0) for suffix in CASES}, targets)


def simulate(case: Case, seed: int, network: Network = EFA) -> dict[str, float]:
    """A link that is never avoided, or never called slow, gives the whole length of the slow phase."""
    fleet, chance = Simulation(case.size, network, seed=seed, traffic=case.traffic), random.Random(f"fault {seed}")
    fleet.run(HEALTHY_SECONDS + chance.random())  # so that the fault comes at any point between two scrapes
    slowed = chance.choice([pair for pair, planned in fleet.planner.plan.pairs().items() if planned.weight])
    began, tally = fleet.now, fleet.tally
    fleet.slow_down(slowed, SLOWDOWN)
    fleet.run(SLOW_SECONDS)

    def of_healthy_pairs(events: list[tuple[float, Pair]]) -> int:
        return sum(pair != slowed or at < began for at, pair in events)

    load = Counter(name for at, pair in tally.placed if at >= began + SETTLING_SECONDS for name in pair)
    blamed_after = (math.ceil(at - began) for at, pair in tally.alarms if pair == slowed and at >= began)
    return {
        "seconds_to_avoid": _seconds_to_avoid(tally, slowed, began, AVOIDED_PART_OF_SHARE / case.size**2),
        "seconds_to_replan": next(blamed_after, SLOW_SECONDS),
        "false_alarms": of_healthy_pairs(tally.alarms),
        "router_doubts_of_healthy_pairs": of_healthy_pairs(tally.doubts),
        "load_imbalance": round(max(load.values()) / (load.total() / len(fleet.endpoints)), 3),
        "requests": len(tally.placed),
    }


def _seconds_to_avoid(tally: Tally, slowed: Pair, began: float, avoided_share: float) -> int:
    """The first second from which no window gives the pair a noticeable share."""
    everyones = Counter(math.floor(at - began) for at, _ in tally.placed)
    its = Counter(math.floor(at - began) for at, pair in tally.placed if pair == slowed)
    windows = [range(start, start + WINDOW_SECONDS) for start in range(SLOW_SECONDS - WINDOW_SECONDS)]
    shares = [sum(its[second] for second in each) / sum(everyones[second] for second in each) for each in windows]
    return next((at for at in range(len(shares)) if max(shares[at:]) < avoided_share), SLOW_SECONDS)
