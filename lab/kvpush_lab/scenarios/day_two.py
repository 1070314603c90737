"""Rolls, stops, scales and crashes a deployment that names no zone and no commit, under checked load."""

import json
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvpush_connector.contract import IDENTITY_ROUTE, Role
from kvpush_lab import client, deploy, paths
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.hostile import apply_hostile_resources
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios import faults
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.load import End, Exchange, background_load
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import count_failures, deployed, wait_for_split_requests
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE
from kvpush_operator.plan.problems import seconds_left
from kvpush_operator.views.pods import Pod

NAME, REPOSITORY = "day-two", "lab/paced"
COMMITS = ("1" * 40, "2" * 40)  # they have the same shapes, and give different answers
LONE_NODE = "p5en-b1"  # its zone has room for only one of the two engines
STOPS = 8
TTFT_OBJECTIVE_SECONDS = 0.4
ZEROS = (
    "zone_changes",
    "mixed_weight_pairs",
    "unreported_crashes",
    "operator_restarts",
    "wrong_answers",
    "failed_requests",
)


class Story:
    def __init__(self, kubectl: Kubectl, ended: list[Exchange], branch: Path) -> None:
        self._kubectl, self._ended, self._branch, self._chance = kubectl, ended, branch, random.Random(1)
        self.zones: list[str] = []  # after each step
        self.weights: dict[str, set[str]] = {}  # by pod name
        self.stop_seconds: list[float] = []
        self._start_seconds = 0.0
        self._settle()

    def roll(self, times: int) -> None:
        variables = self._kubectl.get("di", NAME)["spec"]["engine"].get("env", [])
        for number in range(1, times + 1):
            self._edit(
                f"Roll, {number} of {times}", engine={"env": [*variables, {"name": "ROLL", "value": str(number)}]}
            )

    def stop_starting_engines(self) -> None:
        """Stops one at a random moment in each eighth of the time that a start takes."""
        self._edit("Make room for more engines", prefill=_gpus(4), decode=_gpus(4))
        for number in range(STOPS):
            delay = (number + self._chance.random()) / STOPS * self._start_seconds
            with step(f"Stop an engine {delay:.1f} s into its start"):
                self._patch(decode={"replicas": 2})
                name = wait_until(lambda: next((p.name for p in self._pods() if p.loading_since), None), "an engine")
                time.sleep(delay)
                self._patch(decode={"replicas": 1})
                self.stop_seconds.append(self._seconds_until_gone(name))
        self._settle()

    def move_the_branch(self) -> None:
        self._branch.write_text(COMMITS[1])
        self._edit("Move the hub's branch, and scale up", prefill={"replicas": 2}, decode={"replicas": 2})

    def crash(self) -> int:
        """Returns 1 unless the status, its record of restarts and an Event all report it."""
        with step("Crash an engine"):
            name = next(pod.name for pod in self._pods() if pod.role == Role.DECODE)
            faults.Pod.find(self._kubectl, name).signal(signal.SIGKILL)
            reasons = set()

            def is_back() -> bool:
                reasons.add(deploy.current_conditions(self._kubectl, NAME)["Degraded"]["reason"])
                pod = Pod.parse(self._kubectl.get("pods", name))
                return pod.is_ready and bool(pod.status.container_statuses[0].restart_count)

            wait_until(is_back, "it to restart", 200, interval=0.5)
            self._settle()
        restarts = self._status().get("restarts", {}).get("latest", ())
        events = (each for each in self._kubectl.items("events") if each["reason"] == "Crashed")
        is_recorded = [(each["pod"], "SIGKILL" in each["cause"]) for each in restarts] == [(name, True)]
        return int(not ("Crashed" in reasons and is_recorded and any(name in each["message"] for each in events)))

    def late_percents(self) -> tuple[int, float]:
        """Returns the share of late requests in one minute, by the status and by the clients."""
        self._edit("Set an objective", objectives={"timeToFirstTokenMilliseconds": round(1e3 * TTFT_OBJECTIVE_SECONDS)})
        with step("Compare the status's late requests with the clients'"):
            began, (ended, measured) = self._next_minute()[0], self._next_minute()
        window = [each for each in self._ended if began < each.ended <= ended and each.end is End.COMPLETE]
        late = sum(each.ttft > TTFT_OBJECTIVE_SECONDS for each in window)
        return measured["latePercent"], round(100 * late / len(window), 1)

    def _next_minute(self) -> tuple[float, Any]:
        before = self._status()["measured"]
        now = wait_until(lambda: (it := self._status()["measured"]) != before and it, "new figures", 90, interval=0.2)
        return time.monotonic(), now

    def _seconds_until_gone(self, name: str) -> float:
        began = time.monotonic()
        wait_until(lambda: not self._kubectl.get("pods", name), f"{name} to stop", 200)
        return time.monotonic() - began

    def _edit(self, title: str, **spec: Any) -> None:
        with step(title):
            self._patch(**spec)
            self._settle()

    def _patch(self, **spec: Any) -> None:
        self._kubectl.patch("di", NAME, {"spec": spec})

    def _status(self) -> Any:
        return self._kubectl.get("di", NAME)["status"]

    def _pods(self) -> list[Pod]:
        return [Pod.parse(each) for each in deploy.engine_pods(self._kubectl, NAME)]

    def _settle(self) -> None:
        deploy.wait_until_settled(self._kubectl, NAME, timeout=300)
        pods = self._pods()
        self.zones.append(",".join(sorted({str(pod.topology and pod.topology.zone) for pod in pods})))
        self._start_seconds = _seconds_loading(max(pods, key=lambda pod: pod.metadata.creation_timestamp))
        for role in Role:
            for name, url in deploy.pod_urls(self._kubectl, NAME, role).items():
                self.weights.setdefault(name, set()).add(client.request_json(url + IDENTITY_ROUTE)["weights"])
        wait_for_split_requests(self._ended)


def day_two(kubectl: Kubectl, rolls: int) -> Verdict:
    operators, others = kubectl.within(DEFAULT_NAMESPACE), kubectl.within("hostile")
    with _hub_cache() as cache, _namespace(others):
        resource = deploy.always_split(deploy.lab_resource(NAME, Model.PACED, (), prefill=_gpus(8), decode=_gpus(8)))
        resource["spec"]["model"] = {"uri": f"hf://{REPOSITORY}"}
        resource["spec"]["engine"].setdefault("env", []).append({"name": "HF_HUB_CACHE", "value": str(cache.parent)})
        kubectl("cordon", LONE_NODE)  # only so that the first install lands where it fits
        with deployed(kubectl, resource) as url, background_load(url, _requests(), clients=4) as exchanges:
            kubectl("uncordon", LONE_NODE)
            with step("Apply hostile resources beside it"):
                apply_hostile_resources(others)
            story = Story(kubectl, exchanges, cache / "refs" / "main")
            story.roll(rolls)
            story.stop_starting_engines()
            story.move_the_branch()
            unreported, (by_status, by_clients) = story.crash(), story.late_percents()
    statuses = (pod.status.container_statuses[0] for pod in map(Pod.parse, operators.items("pods")))
    split = [each for each in exchanges if each.served.startswith("split")]
    figures: dict[str, object] = {
        "requests": len(exchanges),
        "split_requests": len(split),
        "zone_changes": sum(zone != story.zones[0] for zone in story.zones),
        "mixed_weight_pairs": len({it for each in split if _is_mixed(story, *(it := (each.prefill, each.engine)))}),
        "engines_off_the_first_commit": sum(each != {COMMITS[0]} for each in story.weights.values()),
        "unreported_crashes": unreported,
        "operator_restarts": sum(each.restart_count for each in statuses),
        "failed_requests": count_failures(exchanges),
        "wrong_answers": count_wrong_answers(exchanges),
        "longest_stop_while_starting_seconds": round(max(story.stop_seconds), 1),
        "late_percent_by_status": by_status,
        "late_percent_by_clients": by_clients,
        "late_percent_error": round(abs(by_status - by_clients), 1),
    }
    limits = {"longest_stop_while_starting_seconds": ("<=", 10), "late_percent_error": ("<=", 2)}
    return Verdict(figures, dict.fromkeys((*ZEROS, "engines_off_the_first_commit"), ("==", 0)) | limits)


def _is_mixed(story: Story, *pods: str) -> bool:
    return len({weights for pod in pods for weights in story.weights.get(pod, ())}) > 1


def _gpus(count: int) -> dict[str, Any]:
    return {"resources": {"limits": {"nvidia.com/gpu": count}}}


def _seconds_loading(pod: Pod) -> float:
    running = pod.status.container_statuses[0].state.running
    assert running and running.started_at
    return -seconds_left(0, running.started_at, pod.readiness_changed_at)


@contextmanager
def _namespace(kubectl: Kubectl) -> Iterator[None]:
    kubectl("create", "namespace", kubectl.namespace)
    try:
        yield
    finally:
        kubectl("delete", "namespace", kubectl.namespace, "--wait=false")


@contextmanager
def _hub_cache() -> Iterator[Path]:
    """Yields a repository in a hub cache that all pods see. They are offline, so its branches stand for the hub's."""
    cache = paths.MODELS / NAME / f"models--{REPOSITORY.replace('/', '--')}"
    try:
        for seed, commit in enumerate(COMMITS):
            config = Path(
                shutil.copytree(Model.PACED.source, cache / "snapshots" / commit, dirs_exist_ok=True), "config.json"
            )
            config.write_text(json.dumps(json.loads(config.read_text()) | {"pace_seed": seed}))
        (cache / "refs").mkdir(exist_ok=True)
        (cache / "refs" / "main").write_text(COMMITS[0])
        yield cache
    finally:
        shutil.rmtree(cache.parent, ignore_errors=True)


def _requests() -> Callable[[], Exchange]:
    """Makes streamed chats. Some outlast the pause before SIGTERM, and the longest prompts miss the objective."""
    chance = random.Random(1)

    def chat() -> Exchange:
        words = chance.choices(("red", "green", "blue", "one", "two", "three"), k=chance.choice((40, 400, 400, 2400)))
        return Exchange(" ".join(words), chance.choice((4, 8, 16, 16, 32, 32, 200)), Api.CHAT)

    return chat
