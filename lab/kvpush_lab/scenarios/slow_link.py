"""Slows one pair of a 2P2D deployment under steady load, and heals it, several times over. Last, it cuts that link."""

import contextlib
import csv
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.client import Scrape
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.processes import Daemon, run
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.chaos_load import WORDS
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import Exchange, background_load
from kvpush_lab.scenarios.pairing_watch import PairingWatch, watching_pairing
from kvpush_lab.scenarios.slow_link_figures import Phase, Repeat, Story, draw
from kvpush_lab.scenarios.stage import count_failures, deployed
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import KVPUSH

NAME = "slow-link"
PROMPT_WORDS = 470  # with the chat template, that fills one 512-token step
# Here the CPU copies the KV. At the higher rate the lab needs a whole core, and on two a busy machine has no more.
REQUESTS_PER_SECOND, REQUESTS_PER_BUSY_SECOND = 3, 2
SLOW_MEGABITS = 750
DOUBTS = "kvpush_router_slow_pushes_total"
EVEN_SECONDS, SLOW_SECONDS, LONGEST_HEALING_SECONDS = 12, 55, 70
# On a quiet machine, and on a busy one.
MOST = {
    "seconds_to_avoid": (5, 10),
    "p90_ttft_vs_healthy": (1.15, 1.3),
    "p90_second_token_vs_healthy": (1.15, 1.3),
    "seconds_to_recover": (25, 40),
    "even_links_vs_uniform": (1.03, 1.05),
    "load_imbalance": (1.2, 1.2),
    "false_alarms": (0, 0),
}
# The first shows that the fault hurts. Without it, a link that was never slowed would pass.
INVARIANTS = {"slowed_pair_vs_healthy": (">=", 3), "failed_requests": ("==", 0)}


@dataclass
class Director:
    """Runs the phases on a deployment that is under load."""

    kubectl: Kubectl
    prefill: Pod
    decode: Pod
    story: Story

    def phase(self, title: str, policy: str, seconds: float, until: Callable[[Phase], object] | None = None) -> Phase:
        began = time.monotonic()
        self.kubectl.patch("di", NAME, {"spec": {"pairing": {"policy": policy}}})
        with step(f"{title}, with policy {policy}"):
            while (now := time.monotonic()) < began + seconds and not (until and until(Phase(began, now))):
                time.sleep(0.25)  # the length of a measurement
        return Phase(began, now)

    def slow_and_heal(self, policy: str) -> tuple[Phase, Phase]:
        with self.prefill.slowed(self.decode, SLOW_MEGABITS):
            slow = self.phase("One slow link", policy, SLOW_SECONDS)
            console.print(run(KVPUSH, "status", NAME, env=self.kubectl.environment()), markup=False)
        return Phase(slow.began, time.monotonic()), self.phase(
            "Healed", "Latency", LONGEST_HEALING_SECONDS, self.story.has_recovered
        )

    def repeat(self) -> Repeat:
        """The policies take turns on even links, so that a drift in the machine's speed favours neither."""
        even = [self.phase("Even links", each, EVEN_SECONDS) for each in ("Latency", "Uniform", "Uniform", "Latency")]
        return Repeat([even[0], even[3]], even[1:3], *self.slow_and_heal("Latency"))


def slow_link(kubectl: Kubectl, repeats: int, is_busy: bool, plot: Path | None, samples: Path | None) -> Verdict:
    chance, two = random.Random(1), {"replicas": 2}
    rate = REQUESTS_PER_BUSY_SECOND if is_busy else REQUESTS_PER_SECOND

    def request() -> Exchange:
        return Exchange(" ".join(chance.choices(WORDS, k=PROMPT_WORDS)), 4, Api.CHAT)

    with (
        deployed(kubectl, deploy.always_split(deploy.lab_resource(NAME, Model.PACED, prefill=two, decode=two))) as url,
        watching_pairing(kubectl, NAME) as watch,
        half_of_the_cpu_taken() if is_busy else contextlib.nullcontext(),
        background_load(url, request, per_second=rate) as exchanges,
    ):
        prefill, decode = (Pod.find(kubectl, min(deploy.pod_urls(kubectl, NAME, role))) for role in Role)
        story = Story((prefill.name, decode.name), exchanges, watch.alarms)
        director = Director(kubectl, prefill, decode, story)
        director.phase("Warm up", "Latency", 15)
        for _ in range(repeats):
            story.repeats.append(director.repeat())
            console.print(story.figures_of(story.repeats[-1]), markup=False)
        story.slow_uniform, story.healed_uniform = director.slow_and_heal("Uniform")
        story.cut_at = time.monotonic()
        with prefill.cut_off(decode):
            director.phase("One link cut", "Latency", 25)
        console.print(kubectl("events", f"--for=di/{NAME}"), markup=False)
        routers = map(Scrape, deploy.pod_urls(kubectl, NAME, labels.ROUTER_ROLE).values())
        doubts = [sample for router in routers for sample in router.samples if sample.name == DOUBTS]
    if plot:
        draw(plot, story)
    if samples:
        write_samples(samples, watch, story)
    elsewhere = (each.value for each in doubts if (each.labels["prefill"], each.labels["decode"]) != story.pair)
    figures = story.figures() | {
        "router_doubts_of_healthy_pairs": int(sum(elsewhere)),
        "failed_requests": count_failures(exchanges),
        "busy": is_busy,
    }
    targets = {name: ("<=", float(most[is_busy])) for name, most in MOST.items()}
    return Verdict(figures, INVARIANTS, targets | {"p90_uniform_vs_latency": (">=", 2)})


@contextlib.contextmanager
def half_of_the_cpu_taken() -> Iterator[None]:
    spinners = max(1, len(os.sched_getaffinity(0)) // 2)
    with contextlib.ExitStack() as at_end:
        for _ in range(spinners):
            at_end.callback(Daemon([sys.executable, "-c", "while True: pass"], Path(os.devnull)).kill)
        yield


def write_samples(path: Path, watch: PairingWatch, story: Story) -> None:
    """Writes the pushes of each second as CSV, with whether the link from p0 to d0 was slowed then."""
    with path.open("w", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["second", "slowed", "prefill", "decode", "kind", "pushes", "tokens", "milliseconds"])
        for at, measured in watch.measurements:
            when = round(at - watch.measurements[0][0]), int(any(at in phase for phase in story.slow_phases))
            for ((prefill, decode), kind), pushes in measured.pushes.items():
                sums = map(round, (pushes.count, pushes.tokens, 1e3 * pushes.seconds))
                rows.writerow([*when, f"p{prefill[-1]}", f"d{decode[-1]}", kind, *sums])
