"""Slows one pair of a 2P2D deployment under steady load, heals it, and cuts it, with and without measured pairing."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median, quantiles

from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.processes import run, wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, background_load, random_tokens
from kvpush_lab.scenarios.stage import Verdict, deployed
from kvpush_lab.stack import KVPUSH

NAME = "slow-link"
PROMPT_TOKENS, REQUESTS_PER_SECOND = 512, 3
SLOW_MEGABITS = 750
WINDOW_SECONDS = 10
TARGETS = {
    "slowed_pair_ttft_vs_healthy": (">=", 3),
    "seconds_to_avoid": ("<=", 15),
    "p90_ttft_vs_healthy": ("<=", 1.15),
    "p90_ttft_uniform_vs_latency": (">=", 2),
    "load_imbalance": ("<=", 1.2),
    "seconds_to_recover": ("<=", 60),
    "even_links_vs_uniform": ("<=", 1.03),
    "failed_requests": ("==", 0),
}


@dataclass(frozen=True)
class Phase:
    began: float
    ended: float

    def of(self, exchanges: Sequence[Exchange], skip_seconds: float = 0) -> list[Exchange]:
        return [exchange for exchange in exchanges if self.began + skip_seconds <= exchange.began < self.ended]


def slow_link(kubectl: Kubectl, plot: Path | None) -> Verdict:
    chance, two = random.Random(1), {"replicas": 2}
    resource = deploy.lab_resource(NAME, Model.PACED, prefill=two, decode=two, router={"minRemotePrefillTokens": 0})

    def phase(title: str, policy: str, seconds: float) -> Phase:
        kubectl.patch("di", NAME, {"spec": {"pairing": {"policy": policy}}})
        with step(f"{title}, with policy {policy}"):
            began = time.monotonic()
            time.sleep(seconds)  # the length of a measurement
            return Phase(began, time.monotonic())

    def request() -> Exchange:
        return Exchange(random_tokens(chance, PROMPT_TOKENS), 4)

    def on_pair(exchange: Exchange) -> bool:
        return (exchange.prefill, exchange.engine) == (prefill.name, decode.name)

    with deployed(kubectl, resource) as url, background_load(url, request, per_second=REQUESTS_PER_SECOND) as exchanges:
        prefill, decode = (Pod.find(kubectl, min(deploy.pod_urls(kubectl, NAME, role))) for role in Role)
        phase("Warm up", "Latency", 15)
        even = [phase("Even links", policy, 10) for policy in ("Latency", "Uniform") * 5]  # in turns, against drift
        with prefill.slowed(decode, SLOW_MEGABITS):
            slow = phase("One slow link", "Latency", 60)
            console.print(run(KVPUSH, "status", NAME, env=kubectl.environment()), markup=False)
        healed = phase("Healed", "Latency", 70)
        with prefill.slowed(decode, SLOW_MEGABITS):
            slow_uniform = phase("One slow link", "Uniform", 60)
        phase("Healed", "Latency", 10)
        seen = len(exchanges)
        wait_until(lambda: sum(map(on_pair, exchanges[seen:])) >= 5, "the pair to be used again, to cut it in use", 120)
        with prefill.cut_off(decode):
            phase("One link cut", "Latency", 25)
        events = kubectl("events", f"--for=di/{NAME}")
    console.print(events, markup=False)

    def shares(during: Phase) -> list[float]:
        """The pair's share of the requests in the window that starts at each second."""
        starts = [during.began + second for second in range(int(during.ended - during.began) - WINDOW_SECONDS)]
        return [mean(map(on_pair, Phase(start, start + WINDOW_SECONDS).of(exchanges))) for start in starts]

    healthy, uniform = (ttfts([e for part in parts for e in part.of(exchanges)]) for parts in (even[::2], even[1::2]))
    steered = slow.of(exchanges, skip_seconds=15)
    load = Counter(name for exchange in steered for name in (exchange.prefill, exchange.engine))
    while_slow, once_healed = shares(slow), shares(healed)
    figures: dict[str, object] = {
        "requests": len(exchanges),
        "healthy_median_ttft_ms": round(1e3 * median(healthy)),
        "slowed_pair_ttft_vs_healthy": ratio(
            median(ttfts(list(filter(on_pair, slow_uniform.of(exchanges))))), median(healthy)
        ),
        # The first second from which no window has 5%; and the end of the first window that has half a fair share.
        "seconds_to_avoid": next((at for at in range(len(while_slow)) if max(while_slow[at:]) < 0.05), None),
        "p90_ttft_vs_healthy": ratio(p90(ttfts(steered)), p90(healthy)),
        "p90_ttft_uniform_vs_latency": ratio(p90(ttfts(slow_uniform.of(exchanges, 15))), p90(ttfts(steered))),
        "load_imbalance": ratio(max(load.values()), sum(load.values()) / 4),
        "seconds_to_recover": next(
            (at + WINDOW_SECONDS for at, share in enumerate(once_healed) if share >= 0.125), None
        ),
        "even_links_vs_uniform": ratio(median(healthy), median(uniform)),
        "failed_requests": sum(exchange.end is not End.COMPLETE for exchange in exchanges),
    }
    if plot:
        draw(plot, exchanges, {"Latency": slow, "Uniform": slow_uniform})
    return Verdict(figures, TARGETS)


def ttfts(exchanges: Sequence[Exchange]) -> list[float]:
    return [exchange.ttft for exchange in exchanges]


def p90(values: Sequence[float]) -> float:
    return quantiles(values, n=10)[-1]


def ratio(value: float, base: float) -> float:
    return round(value / base, 3)


def draw(path: Path, exchanges: Sequence[Exchange], phases: dict[str, Phase]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    for axes, (policy, slow) in zip(figure.subplots(2, sharex=True, sharey=True), phases.items(), strict=True):
        shown = Phase(slow.began - 20, slow.ended + 20).of(exchanges)
        axes.axvspan(0, slow.ended - slow.began, color="0.92", label="one link is slow")
        axes.scatter([e.began - slow.began for e in shown], [1e3 * e.ttft for e in shown], s=6, label="a request")
        axes.set(title=f"pairing.policy: {policy}", ylabel="TTFT (ms)")
    axes.set(xlabel="Seconds since the link was slowed (paced engines, TCP)", ylim=(0, None))
    figure.axes[0].legend(loc="upper right")
    figure.savefig(path, dpi=110)
