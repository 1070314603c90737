"""The last turn of the chaos scenario, in which one of the two routers is killed under load.

Its own requests are lost with it, so they are counted apart from the scenario's others.
"""

import signal
import time
from dataclasses import dataclass

from kvpush_lab import deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.chaos_load import ChaosLoad
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, background_load

CLIENTS = 16  # so that each router surely has handoffs under way
REQUESTS_BEFORE, REQUESTS_AFTER = 20, 40


@dataclass(frozen=True)
class RouterKill:
    at: float
    exchanges: list[Exchange]

    @property
    def figures(self) -> dict[str, object]:
        lost = [each for each in self.exchanges if each.end is not End.COMPLETE]
        return {
            "requests_lost_with_a_router": sum(each.began <= self.at for each in lost),
            "requests_refused_after_it": sum(each.began > self.at for each in lost),
            "seconds_of_failures_after_it": round(max((each.ended - self.at for each in lost), default=0), 1),
        }


def kill_a_router(kubectl: Kubectl, name: str, url: str) -> RouterKill:
    router = Pod.find(kubectl, min(deploy.pod_urls(kubectl, name, "router")))
    with step(f"Kill {router.name}"), background_load(url, ChaosLoad(seed=2).next_streamed_chat, CLIENTS) as ended:
        wait_until(lambda: len(ended) >= REQUESTS_BEFORE, "traffic", timeout=90)
        at = time.monotonic()
        router.signal(signal.SIGKILL)
        wait_until(lambda: router.is_replaced(kubectl), "a new container", timeout=200, interval=1)
        kubectl("wait", "--for=condition=Ready", f"pod/{router.name}", "--timeout=120s")
        enough = len(ended) + REQUESTS_AFTER
        wait_until(lambda: len(ended) >= enough, "traffic", timeout=90)
    return RouterKill(at, ended)
