"""1P2D on LIBFABRIC. One decode engine is frozen, cut off and killed mid-write, while pushes to the other are timed.

Then, with the first one frozen under a write again, 50 writes to the other are made to fail.
"""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median, quantiles

from kvpush_connector.contract import PEER_SLOTS_METRIC, PUSH_FAILURES_METRIC, Role
from kvpush_lab import deploy
from kvpush_lab.client import Scrape, try_json
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model, default_backend
from kvpush_lab.errors import LabError
from kvpush_lab.legs import leg_bodies, open_request, time_handoff
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.faults import Pod, kept_dead, kubelet_of
from kvpush_lab.scenarios.load import random_tokens
from kvpush_lab.scenarios.stage import deployed
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.api.profiles import Backend

NAME = "bad-peer"
FAULTS = ("frozen", "cut_off", "killed")
USUAL_SECONDS, FAULT_SECONDS = 10, 20  # a write to an unreachable peer takes 8 s to fail
TIMED_TOKENS, VICTIMS_TOKENS = 512, 3000
FAILURES = 50
LINK_SWITCH = "/tmp/link-down"


def bad_peer(kubectl: Kubectl) -> Verdict:
    if default_backend() is not Backend.LIBFABRIC:
        raise LabError("this scenario needs the LIBFABRIC backend")
    switch = {"env": [{"name": "KVPUSH_LAB_LINK_DOWN", "value": LINK_SWITCH}]}
    figures: dict[str, object] = {}
    with deployed(kubectl, deploy.lab_resource(NAME, Model.PACED, prefill=switch, decode={"replicas": 2})):
        run = Run(kubectl)
        for fault in FAULTS:
            with step(f"Time pushes, before and while the other decode engine is {fault.replace('_', ' ')}"):
                usual = run.time_pushes(USUAL_SECONDS)
                with run.struck(fault):
                    during = run.time_pushes(FAULT_SECONDS)
            figures[f"{fault}_median_vs_usual"] = round(median(during) / median(usual), 2)
            figures[f"{fault}_p90_vs_usual"] = round(quantiles(during, n=10)[-1] / quantiles(usual, n=10)[-1], 2)
            figures[f"{fault}_slowest_vs_usual"] = round(max(during) / max(usual), 2)
        targets = dict.fromkeys(figures, ("<=", 2.0))
        with step(f"Fail {FAILURES} writes, with the other decode engine frozen"), run.struck("frozen"):
            figures |= run.fail_writes()
    figures |= {"usual_push_ms": round(median(usual) * 1e3), "failed_pushes": run.failed}
    figures |= {"writes_hit": sum(run.writes_hit)}
    figures |= {"missed": [fault for fault, hit in zip((*FAULTS, "frozen"), run.writes_hit, strict=True) if not hit]}
    invariants = {"failed_pushes": ("==", 0), "writes_hit": ("==", len(FAULTS) + 1), "new_peer_slots": ("==", 0)}
    return Verdict(
        figures, invariants | {"induced_failures": (">=", FAILURES), "seconds_to_work_again": ("<=", 60)}, targets
    )


class Run:
    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl, self._chance = kubectl, random.Random(1)
        ((self._prefill_name, self._prefill),) = deploy.pod_urls(kubectl, NAME, Role.PREFILL).items()
        decodes = sorted(deploy.pod_urls(kubectl, NAME, Role.DECODE).items())
        (self._victim_name, self._victim), (self._good_name, self._good) = decodes
        self.failed = 0
        self.writes_hit: list[bool] = []  # for each fault, whether it met a write in flight

    def time_pushes(self, seconds: float) -> list[float]:
        times, until = list[float | None](), time.monotonic() + seconds
        while time.monotonic() < until or len(times) < 2:
            times.append(self._push(self._good))
        self.failed += times.count(None)
        return [float(FAULT_SECONDS) if each is None else each for each in times]

    @contextmanager
    def struck(self, fault: str) -> Iterator[None]:
        """Applies the fault when the first chunks of a long prompt have been written, and the rest have not."""
        pod, written = Pod.find(self._kubectl, self._victim_name), self._count("vllm:nixl_bytes_transferred_count")
        prefill_leg, decode_leg = leg_bodies(self._prefill, random_tokens(self._chance, VICTIMS_TOKENS))
        kubelet = kubelet_of(self._kubectl, pod)  # looked up now, because the push is over in about half a second
        strikes = {"frozen": pod.frozen(), "cut_off": pod.cut_off(), "killed": kept_dead(pod, kubelet)}
        failures = self._failed_handoffs()
        with ExitStack() as stack:
            stack.enter_context(closing(open_request(self._victim, decode_leg)))
            prefilling = stack.enter_context(closing(open_request(self._prefill, prefill_leg)))
            wait_until(lambda: self._count("vllm:nixl_bytes_transferred_count") > written, "a write", interval=0.01)
            stack.enter_context(strikes[fault])
            prefilling.getresponse()
            yield
            has_died = fault != "frozen" and self._failed_handoffs() > failures
            self.writes_hit.append(has_died or self._count("kvpush_quarantined_blocks") > 0)
        wait_until(lambda: try_json(f"{self._victim}/v1/models"), "the engine to be back", 300, interval=1)
        wait_until(lambda: self._push(self._victim) is not None, "its pair to work again", 120, interval=1)

    def fail_writes(self) -> dict[str, object]:
        def failures() -> float:
            return self._count(f"{PUSH_FAILURES_METRIC}_total", peer=self._good_name)

        before, slots = failures(), self._count(PEER_SLOTS_METRIC)
        self._kubectl("exec", self._prefill_name, "--", "touch", LINK_SWITCH)
        wait_until(lambda: self._push(self._good, 64) is None and failures() >= before + FAILURES, "the failures", 600)
        self._kubectl("exec", self._prefill_name, "--", "rm", LINK_SWITCH)
        healed_at = time.monotonic()
        wait_until(lambda: self._push(self._good) is not None, "the pair to work again", 600)
        seconds = time.monotonic() - healed_at
        self.time_pushes(USUAL_SECONDS)
        return {
            "induced_failures": round(failures() - before),
            "seconds_to_work_again": round(seconds, 1),
            "new_peer_slots": round(self._count(PEER_SLOTS_METRIC) - slots),
        }

    def _failed_handoffs(self) -> float:
        return sum(self._count("kvpush_handoffs_total", outcome=each) for each in ("write_failed", "peer_gone"))

    def _push(self, decode_url: str, tokens: int = TIMED_TOKENS) -> float | None:
        return time_handoff(self._prefill, decode_url, random_tokens(self._chance, tokens), FAULT_SECONDS)

    def _count(self, name: str, **labels: str) -> float:
        return Scrape(self._prefill).total(name, **labels)
