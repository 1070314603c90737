"""Real pods follow the load up and down, go to zero and wake, and then obey an HPA. The operator restarts midway."""

import itertools
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.bench.contest import ENGINE_FLAGS, MODEL
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.flaps import Change
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.chaos_load import WORDS
from kvpush_lab.scenarios.load import Exchange, background_load
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import count_failures, deployed, wait_for_split_requests
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE

NAME, IDLE_SECONDS, MOST_GPUS = "autoscale", 20, 3
# Requests a second, and the words and answer tokens of each. The first needs two prefill engines, and the second two
# decode engines, so the budget makes one role give way to the other.
PROMPTS, ANSWERS, LIGHT = (2.0, 2300, 8), (1.8, 1000, 440), (0.5, 400, 16)
CHECKED_EVERY = 5  # answers, since the long ones take a while to make again
EXPECTED = {Role.PREFILL: [1, 2, 1, 0, 1, 2], Role.DECODE: [1, 2, 1, 0, 1]}
PROMISES = (
    "failed_requests",
    "wrong_answers",
    "flaps",
    "spec_writes",
    "gpus_over_budget",
    "engines_stopped_by_restart",
)


class Counts:
    """Watches the StatefulSets and their pods, and so sees what happened, whatever the operator says."""

    def __init__(self, kubectl: Kubectl) -> None:
        self.changes, self.most_pods = list[Change](), 0
        self._kubectl, self._stop = kubectl, threading.Event()
        self.now = dict.fromkeys(Role, 1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def of(self, role: Role) -> list[int]:
        return [1, *(change.after for change in self.changes if change.role is role)]

    def _watch(self) -> None:
        while not self._stop.wait(2):
            sets = self._kubectl.items("statefulsets", f"{labels.INSTANCE}={NAME}")
            self.most_pods = max(self.most_pods, len(deploy.engine_pods(self._kubectl, NAME)))
            for each in sets:
                role, count = Role(each["metadata"]["labels"][labels.ROLE]), each["spec"]["replicas"]
                if count != self.now[role]:
                    self.changes.append(Change(time.monotonic(), role, self.now[role], count))
                    self.now[role] = count


class Story:
    def __init__(self, kubectl: Kubectl, url: str, counts: Counts) -> None:
        self.exchanges, self.figures = list[Exchange](), dict[str, object]()
        self._kubectl, self._url, self._counts, self._chance = kubectl, url, counts, random.Random(1)

    def tell(self) -> None:
        with self._load("Send long prompts, until prefill has grown", *PROMPTS):
            self._settle_at(2, 1, "seconds_to_scale_up")
            self._restart_the_operator()
        with self._load("Send long answers, until a GPU has moved to decode", *ANSWERS):
            self._settle_at(1, 2, "seconds_to_move_a_gpu")
        with self._load("Send a light load, until decode has shrunk", *LIGHT):
            self._settle_at(1, 1, "seconds_to_scale_down")
        with step("Send nothing, until every engine has gone"):
            self._kubectl.patch("di", NAME, {"spec": {"autoscaling": {"idleSecondsToZero": IDLE_SECONDS}}})
            wait_until(lambda: not deploy.engine_pods(self._kubectl, NAME), "the engines to stop", 120, interval=1)
            deploy.wait_until_settled(self._kubectl, NAME)
        with self._load("Wake it, and then give prefill to an HPA", *LIGHT) as ended:
            wait_for_split_requests(ended)
            self.figures["seconds_to_wake"] = round(max(each.ttft for each in ended))
            self._kubectl.patch("di", NAME, {"spec": {"prefill": {"autoscaling": None}}})
            self._kubectl("autoscale", f"inferencerole/{NAME}-prefill", "--min=2", "--max=2")
            try:
                self._settle_at(2, 1, "seconds_to_obey_the_hpa")
            finally:
                self._kubectl("delete", "hpa", f"{NAME}-prefill")
        self.figures["spec_writes"] = self._kubectl.get("di", NAME)["metadata"]["generation"] - 3  # made, and two edits

    @contextmanager
    def _load(self, title: str, per_second: float, words: int, tokens: int) -> Iterator[list[Exchange]]:
        def request() -> Exchange:
            return Exchange(" ".join(self._chance.choices(WORDS, k=words)), tokens, Api.CHAT)

        with step(title), background_load(self._url, request, per_second=per_second, seconds=400) as ended:
            yield ended
        self.exchanges += ended

    def _settle_at(self, prefills: int, decodes: int, figure: str) -> None:
        """The figure is the time until the counts changed, which leaves out the engines' start."""
        began, wanted = time.monotonic(), {Role.PREFILL: prefills, Role.DECODE: decodes}
        wait_until(lambda: self._counts.now == wanted, f"{prefills}P{decodes}D", 480, interval=1)
        self.figures[figure] = round(time.monotonic() - began)
        console.print(self._kubectl.get("di", NAME)["status"].get("autoscaling"), markup=False)
        summaries = [f"{count}/{count}" for count in wanted.values()]
        wait_until(
            lambda: [self._kubectl.get("di", NAME)["status"][r]["summary"] for r in Role] == summaries,
            "them",
            400,
            interval=1,
        )

    def _restart_the_operator(self) -> None:
        before, own = deploy.engine_containers(self._kubectl, NAME), self._kubectl.within(DEFAULT_NAMESPACE)
        own("delete", "pods", "--all")
        own("wait", "--for=condition=Available", "deployments", "--all", "--timeout=120s")
        self._kubectl(
            "delete", "poddisruptionbudget", f"{NAME}-router"
        )  # its return shows that a new leader reconciles
        self._kubectl("wait", "--for=create", f"poddisruptionbudget/{NAME}-router", "--timeout=120s")
        self.figures["engines_stopped_by_restart"] = len(before - deploy.engine_containers(self._kubectl, NAME))


def autoscale(kubectl: Kubectl) -> Verdict:
    role, counts = {"autoscaling": {"maxReplicas": 2}}, Counts(kubectl)
    spec = {
        "prefill": role,
        "decode": role,
        "autoscaling": {"maxGPUs": MOST_GPUS},
        "objectives": {"timeToFirstTokenMilliseconds": 2000, "timePerOutputTokenMilliseconds": 40},
        "router": {"queueTimeoutSeconds": 300},
    }
    with deployed(kubectl, deploy.lab_resource(NAME, MODEL, ENGINE_FLAGS, **spec)) as url, counts.watching():
        story = Story(kubectl, url, counts)
        story.tell()
    figures = story.figures | {
        "requests": len(story.exchanges),
        "failed_requests": count_failures(story.exchanges),
        "wrong_answers": count_wrong_answers(story.exchanges[::CHECKED_EVERY], MODEL),
        "counts": {role: counts.of(role) for role in Role},
        # Each count that the story did not call for is one.
        "flaps": sum(a != b for role in Role for a, b in itertools.zip_longest(counts.of(role), EXPECTED[role])),
        "gpus_over_budget": max(0, counts.most_pods - MOST_GPUS),
    }
    return Verdict(figures, dict.fromkeys(PROMISES, ("==", 0)))
