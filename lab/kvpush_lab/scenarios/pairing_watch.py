"""Watches one resource's pairing from outside: the pushes that its operator sees, and what its plan calls slow."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvpush_common.plan import PairState, config_map_name, read_plan
from kvpush_connector.contract import METRICS_ROUTE, Role
from kvpush_lab import deploy
from kvpush_lab.client import request
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_operator.pairing.counters import Counters, Measurements
from kvpush_operator.pairing.pool import Pair

PERIOD_SECONDS = 1


@dataclass
class PairingWatch:
    """Each entry starts with the time at which it was seen."""

    measurements: list[tuple[float, Measurements]] = field(default_factory=list)
    alarms: list[tuple[float, Pair]] = field(default_factory=list)  # the plan has stopped calling that pair healthy


@contextmanager
def watching_pairing(kubectl: Kubectl, name: str) -> Iterator[PairingWatch]:
    watch, counters, stop = PairingWatch(), Counters(), threading.Event()
    prefills = deploy.pod_urls(kubectl, name, Role.PREFILL)

    def run() -> None:
        before: set[Pair] = set()
        while not stop.wait(PERIOD_SECONDS):
            measured = Measurements()
            for pod, url in prefills.items():
                with request(url + METRICS_ROUTE) as page:
                    counters.read(pod, page.read().decode(), measured)
            watch.measurements.append((time.monotonic(), measured))
            plan = read_plan(kubectl.get("configmap", config_map_name(name)))
            unhealthy = {pair for pair, each in (plan.pairs() if plan else {}).items() if each.state != PairState.OK}
            watch.alarms += [(time.monotonic(), pair) for pair in unhealthy - before]
            before = unhealthy

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(run)
        try:
            yield watch
        finally:
            stop.set()
        watching.result()  # a watch that died has seen no alarms, which must not pass for having none
