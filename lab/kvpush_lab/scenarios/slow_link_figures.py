"""Turns the record of a `slow_link` run into its figures and its picture.

An answer starts from prefill's token, which does not wait for the KV. So a slow link shows in the second token.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from statistics import mean, median, quantiles

from kvpush_lab.scenarios.load import Exchange
from kvpush_operator.pairing.pool import Pair

WINDOW_SECONDS = 10
AVOIDED_SHARE, RECOVERED_SHARE = 0.05, 0.125  # of all requests. A fair share is 0.25
SETTLING_SECONDS = 10  # at the start of a slow phase, which its percentiles leave out
LAG_SECONDS = 3  # from the end of a push to a plan that the watch has seen

Measure = Callable[[Exchange], float]
FIRST: Measure = attrgetter("ttft")
SECOND: Measure = attrgetter("time_to_second_token")


@dataclass(frozen=True)
class Phase:
    began: float = 0
    ended: float = 0

    def __contains__(self, at: float) -> bool:
        return self.began <= at < self.ended

    @property
    def settled(self) -> "Phase":
        return Phase(self.began + SETTLING_SECONDS, self.ended)


@dataclass(frozen=True)
class Repeat:
    even: Sequence[Phase]
    even_uniform: Sequence[Phase]
    slow: Phase
    healed: Phase


@dataclass
class Story:
    pair: Pair  # the one that is slowed
    exchanges: list[Exchange]
    alarms: list[tuple[float, Pair]]
    repeats: list[Repeat] = field(default_factory=list)
    slow_uniform: Phase = field(default_factory=Phase)
    healed_uniform: Phase = field(default_factory=Phase)
    cut_at: float = math.inf

    @property
    def slow_phases(self) -> list[Phase]:
        return [*(repeat.slow for repeat in self.repeats), self.slow_uniform]

    def during(self, *phases: Phase) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if any(exchange.began in phase for phase in phases)]

    def has_recovered(self, healed: Phase) -> bool:
        return self._seconds_to_recover(healed) < healed.ended - healed.began - LAG_SECONDS

    def figures_of(self, repeat: Repeat) -> dict[str, float]:
        """A link that was never avoided, or never used again, gives the whole length of its phase."""
        healthy, steered = self.during(*repeat.even, *repeat.even_uniform), self.during(repeat.slow.settled)
        shares = self._shares(repeat.slow)
        load = Counter(name for exchange in steered for name in (exchange.prefill, exchange.engine))
        never = round(repeat.slow.ended - repeat.slow.began)
        return {
            # The first second from which no window gives the pair a noticeable share.
            "seconds_to_avoid": next((at for at in range(len(shares)) if max(shares[at:]) < AVOIDED_SHARE), never),
            "p90_ttft_vs_healthy": _ratio(_p90, FIRST, steered, healthy),
            "p90_second_token_vs_healthy": _ratio(_p90, SECOND, steered, healthy),
            "load_imbalance": round(max(load.values()) / (load.total() / 4), 3),
            "seconds_to_recover": self._seconds_to_recover(repeat.healed),
        }

    def figures(self) -> dict[str, object]:
        """Each figure that a repeat has is the worst of them all."""
        each = [self.figures_of(repeat) for repeat in self.repeats]
        worst = {name: max(figures[name] for figures in each) for name in each[0]}
        worst["seconds_to_recover"] = max(worst["seconds_to_recover"], self._seconds_to_recover(self.healed_uniform))
        even = self.during(*(phase for repeat in self.repeats for phase in repeat.even))
        uniform = self.during(*(phase for repeat in self.repeats for phase in repeat.even_uniform))
        steered = self.during(*(repeat.slow.settled for repeat in self.repeats))
        unsteered = self.during(self.slow_uniform.settled)
        return {
            "repeats": len(each),
            "requests": len(self.exchanges),
            "healthy_median_ttft_ms": round(1e3 * median(map(FIRST, even))),
            "healthy_median_second_token_ms": round(1e3 * median(map(SECOND, even))),
            **worst,
            "even_links_vs_uniform": max(_ratio(median, token, even, uniform) for token in (FIRST, SECOND)),
            "false_alarms": sum(self._is_false(*alarm) for alarm in self.alarms),
            "slowed_pair_vs_healthy": _ratio(median, SECOND, list(filter(self._is_on_pair, unsteered)), even),
            "p90_uniform_vs_latency": _ratio(_p90, SECOND, unsteered, steered),
        }

    def _is_on_pair(self, exchange: Exchange) -> bool:
        return (exchange.prefill, exchange.engine) == self.pair

    def _is_false(self, at: float, pair: Pair) -> bool:
        faults = [
            *(Phase(each.began, each.ended + LAG_SECONDS) for each in self.slow_phases),
            Phase(self.cut_at, math.inf),
        ]
        return pair != self.pair or not any(at in fault for fault in faults)

    def _shares(self, phase: Phase) -> list[float]:
        """The pair's share of the requests, in the window that starts at each second."""
        requests = self.during(phase)
        starts = (phase.began + second for second in range(int(phase.ended - phase.began) - WINDOW_SECONDS))
        windows = ([each for each in requests if start <= each.began < start + WINDOW_SECONDS] for start in starts)
        return [mean(map(self._is_on_pair, window)) if window else 0 for window in windows]

    def _seconds_to_recover(self, healed: Phase) -> int:
        """The end of the first window in which the pair has half of its fair share."""
        ends = (at + WINDOW_SECONDS for at, share in enumerate(self._shares(healed)) if share >= RECOVERED_SHARE)
        return next(ends, math.ceil(healed.ended - healed.began))


def _p90(values: Iterable[float]) -> float:
    return quantiles(values, n=10)[-1]


def _ratio(
    summary: Callable[[Iterable[float]], float], token: Measure, these: Sequence[Exchange], base: Sequence[Exchange]
) -> float:
    return round(summary(map(token, these)) / summary(map(token, base)), 3) if these else 0


def draw(path: Path, story: Story) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    phases = {"Latency": story.repeats[0].slow, "Uniform": story.slow_uniform}
    for axes, (policy, slow) in zip(figure.subplots(2, sharex=True, sharey=True), phases.items(), strict=True):
        shown = story.during(Phase(slow.began - 15, slow.ended + 15))
        axes.axvspan(0, slow.ended - slow.began, color="0.92", label="one link is slow")
        axes.scatter([e.began - slow.began for e in shown], [1e3 * SECOND(e) for e in shown], s=6, label="a request")
        axes.set(title=f"pairing.policy: {policy}", ylabel="Second token (ms)")
    axes.set(xlabel="Seconds since the link was slowed (paced engines, TCP)", ylim=(0, None))
    figure.axes[0].legend(loc="upper right")
    figure.savefig(path, dpi=110)
