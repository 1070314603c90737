"""Runs `kvpush bench` and `kvpush size` as a user would, on real pods, and checks what they say with the lab's client.

The engines have the 70B's profile, in slow motion. The lab's client goes through the resource's own Service and
routers, and waits for every answer, where the benchmark has routers of its own and cuts its last requests off.
"""

import gzip
import json
import signal
import subprocess
import time
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.rate_search import RateSearch
from kvpush_capacity.traces.load import read_load
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_capacity.traces.synthetic import Workload
from kvpush_capacity.trial import draw_trial
from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_lab import deploy, paths
from kvpush_lab.bench.replay import replay, served
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.errors import LabError
from kvpush_lab.hardware.paced_model import ProfiledModel
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.processes import run, wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import Exchange
from kvpush_lab.scenarios.stage import count_failures, deployed
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import KVPUSH
from kvpush_lab.traces.cuts import fitted, some_requests

NAME, SLOW_MOTION, FOLDER = "advice", 4, paths.RUNS / "advice"
HARDWARE = replace(Profile.LARGE.hardware.slowed(SLOW_MOTION), most_tokens=8192, cache_tokens=2**18)
OBJECTIVES = Objectives(SLOW_MOTION * 0.5, SLOW_MOTION * 0.015)
FIRST_LAYOUT, MOST_ENGINES = (1, 2), 4
REQUESTS, LONGEST_ANSWER_TOKENS, TRIAL_SECONDS = 5000, 90, 40
IDLE_SECONDS = 150  # after which it would sleep, if the operator did not know of the benchmark
ASKED_SHARE = 0.8  # of the first layout's rate, so that `size` needs about as many engines
INVARIANTS = {
    **dict.fromkeys(("left_behind", "engines_restarted", "spec_writes", "failed_requests"), ("==", 0)),
    **dict.fromkeys(("refused_while_serving", "stopped_for_a_user"), ("==", 1)),
    "split_share_unsplit": ("==", 0),
    "split_share_with_fixed_roles": (">=", 0.7),
    "log_tokens_error": ("<=", 0.01),
}
TARGETS = {"bench_error": ("<=", 0.1), "size_error": ("<=", 0.15), "regret": ("<=", 0.1)}
Counts = tuple[int, int]  # of prefill and decode engines


def resource() -> Manifest:
    objectives = OBJECTIVES.as_spec
    roles = {"prefill": {"replicas": FIRST_LAYOUT[0]}, "decode": {"replicas": FIRST_LAYOUT[1]}}
    return deploy.lab_resource(NAME, ProfiledModel(HARDWARE), objectives=objectives, **roles)


def save_trace(chat: Path | None) -> Path:
    """Saves it as a spreadsheet would, and then compresses it."""
    rows = ["GeneratedTokens,TIMESTAMP,ContextTokens"]
    for it in fitted(some_requests(chat, Workload.CHAT, 0, REQUESTS), 1):
        at = datetime(2026, 1, 1) + timedelta(seconds=it.at)
        rows.append(f"{min(it.answer_tokens, LONGEST_ANSWER_TOKENS)},{at},{it.prompt_tokens}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    (path := FOLDER / "chat.csv.gz").write_bytes(gzip.compress("\r\n".join([*rows, "", ""]).encode("utf-8-sig")))
    return path


class Story:
    def __init__(self, kubectl: Kubectl, url: str, trace: Path, repeats: int) -> None:
        self._kubectl, self._url, self._trace, self._repeats = kubectl, url, trace, repeats
        self.exchanges, self.figures = list[Exchange](), dict[str, Any]()

    def tell(self) -> None:
        benched = self._bench()
        advised = self._size(ASKED_SHARE * benched)
        rates = {FIRST_LAYOUT: self._own_rate(FIRST_LAYOUT, benched)}
        self._read_the_logs()
        self._bench_beside_users()
        best, predicted = (advised["prefill"]["replicas"], advised["decode"]["replicas"]), advised["goodRate"]
        if sum(best) > MOST_ENGINES:
            raise LabError(f"`size` asks for {sum(best)} engines, for less than {sum(FIRST_LAYOUT)} have served")
        layouts = [(prefills, sum(best) - prefills) for prefills in range(sum(best))]
        for each in sorted(set(layouts) - rates.keys(), key=lambda each: (each != best, each)):
            self._change_to(each, advised["resource"])
            rates[each] = self._own_rate(each, predicted if each[0] else self.figures["bench_rates"]["unsplit"][0])
        self.figures |= {
            "own_rates": {_name(each): round(rate, 2) for each, rate in rates.items()},
            "bench_error": round(abs(benched / rates[FIRST_LAYOUT] - 1), 3),
            "recommended": _name(best),
            "size_error": round(abs(predicted / rates[best] - 1), 3),
            "regret": round(max(0, 1 - rates[best] / max(rates[each] for each in layouts)), 3),
            "worst_layouts_regret": round(
                1 - min(map(rates.__getitem__, layouts)) / max(map(rates.__getitem__, layouts)), 3
            ),
        }

    def _bench(self) -> float:
        self._kubectl.patch("di", NAME, {"spec": {"autoscaling": {"idleSecondsToZero": IDLE_SECONDS}}})
        deploy.wait_until_settled(self._kubectl, NAME)
        engines, generation = deploy.engine_containers(self._kubectl, NAME), self._generation()
        process = self._start_bench(f"--repeats={self._repeats}", "-o", "json", stdout=subprocess.PIPE)
        (FOLDER / "bench.json").write_bytes(output := process.communicate()[0])
        if process.returncode:
            raise LabError("`kvpush bench` failed")
        report = json.loads(output)
        systems = report["systems"]
        self.figures |= {
            "verdict": report["verdict"],
            "bench_rates": {
                name: [round(each["goodRate"], 2) for each in it["repeats"]] for name, it in systems.items()
            },
            "split_share_unsplit": systems["unsplit"]["split"]["most"],
            "split_share_with_fixed_roles": round(systems["fixed"]["split"]["least"], 2),
            "left_behind": self._left_behind(),
            "engines_restarted": len(engines - deploy.engine_containers(self._kubectl, NAME)),
            "spec_writes": self._generation() - generation,
        }
        self._kubectl.patch("di", NAME, {"spec": {"autoscaling": None}})
        return float(systems["configured"]["goodRate"]["median"])

    def _size(self, rate: float) -> Any:
        command = KVPUSH, "size", NAME, f"--load={self._trace}", f"--rate={rate}", "-o", "json"
        began = time.monotonic()
        with step("kvpush size"):
            (FOLDER / "size.json").write_text(output := run(*command, env=self._kubectl.environment()))
        advice = json.loads(output)
        self.figures["size_seconds"] = round(time.monotonic() - began)
        self.figures["predicted_rates"] = {
            _name((it["prefill"]["replicas"], it["decode"]["replicas"])): it["goodRate"] for it in advice["layouts"]
        }
        console.print(self.figures, markup=False)
        return advice["layouts"][0] | {"resource": advice["resource"]}

    def _own_rate(self, layout: Counts, guess: float) -> float:
        load = read_load(str(self._trace))

        def met_at(rate: float, seed: int) -> float:
            trial = draw_trial(load, OBJECTIVES, rate, TRIAL_SECONDS, seed)
            self.exchanges += (exchanges := replay(trial.requests, [self._url]))
            met = fmean(OBJECTIVES.are_met(served(exchanges[place])) for place in trial.counted)
            console.print(f"  {rate:.2f} requests a second: {met:.0%}")
            return met

        rates: list[float] = []
        with step(f"Find the rate of {_name(layout)} with the lab's client"):
            for seed in range(self._repeats):
                rates.append(RateSearch(rates[-1] if rates else guess, 1.2, 1.2).run(partial(met_at, seed=seed)))
        return fmean(rates)

    def _read_the_logs(self) -> None:
        selector = labels.as_selector(labels.of_role(NAME, labels.ROUTER_ROLE))
        (path := FOLDER / "routers.log").write_text(
            self._kubectl("logs", "-l", selector, "--tail=-1", "--prefix", "--timestamps")
        )
        logged = sum(each.traced.tokens for each in read_load(str(path)).requests)
        counted = sum(each.answer.prompt_tokens + each.answer.output_tokens for each in self.exchanges)
        self.figures["log_tokens_error"] = round(abs(logged / counted - 1), 3)

    def _bench_beside_users(self) -> None:
        """Those of the lab's client are its users."""

        def ask() -> None:
            self.exchanges += replay([TracedRequest(0, 100, 2)], [self._url])

        def ends_with(process: "subprocess.Popen[bytes]", words: bytes) -> int:
            return int(words in process.communicate(timeout=120)[1] and process.returncode == 1)

        def until_it_sends(process: "subprocess.Popen[bytes]") -> None:
            assert process.stderr
            if b"It takes about" not in (line := process.stderr.readline()):
                raise LabError(f"`kvpush bench` did not start: {line.decode()}")

        start = partial(self._start_bench, stderr=subprocess.PIPE)
        with step("Start a benchmark beside users, interrupt one, kill one, and send a request during one"):
            ask()
            self.figures["refused_while_serving"] = ends_with(start(), b"it is serving users")
            until_it_sends(process := start("--while-serving"))
            process.send_signal(signal.SIGINT)
            left = 1 - ends_with(process, b"interrupted") + self._left_behind()
            until_it_sends(process := start("--while-serving"))
            process.kill()
            process.communicate()
            wait_until(lambda: not self._left_behind(), "a killed benchmark's Job to go", 120, interval=2)
            until_it_sends(process := start())
            ask()
            self.figures["stopped_for_a_user"] = ends_with(process, b"a user's request has come")
            self.figures["left_behind"] += left + self._left_behind()

    def _change_to(self, layout: Counts, advised: Manifest) -> None:
        """The recommended layout is applied as it was printed, and the others differ from that only in their counts."""
        with step(f"Change to {_name(layout)}"):
            for role, count in zip(("prefill", "decode"), layout, strict=True):
                advised["spec"][role]["replicas"] = count
            self._kubectl.apply(advised)
            deploy.wait_until_settled(self._kubectl, NAME)
            deploy.wait_for_routers(self._kubectl, NAME)

    def _start_bench(self, *flags: str, **pipes: Any) -> "subprocess.Popen[bytes]":
        command = [str(KVPUSH), "bench", NAME, f"--load={self._trace}", f"--seconds={TRIAL_SECONDS}", *flags]
        return subprocess.Popen([*command, f"--page={FOLDER / 'bench.html'}"], env=self._kubectl.environment(), **pipes)

    def _left_behind(self) -> int:
        selector = f"{labels.ROLE}={labels.BENCH_ROLE}"
        return len(self._kubectl.items("jobs", selector) + self._kubectl.items("pods", selector))

    def _generation(self) -> int:
        return int(self._kubectl.get("di", NAME)["metadata"]["generation"])


def _name(layout: Counts) -> str:
    return f"{layout[0]}P{layout[1]}D"


def advice(kubectl: Kubectl, trace: Path, repeats: int) -> Verdict:
    with deployed(kubectl, resource()) as url:
        story = Story(kubectl, url, trace, repeats)
        story.tell()
    return Verdict(story.figures | {"failed_requests": count_failures(story.exchanges)}, INVARIANTS, TARGETS)
