"""Serves two models whose engines span nodes. Under checked load, it kills pods of engines and rolls them."""

import contextlib
import json
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import mean

from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster import layout
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import TINY_CACHE_BLOCKS, Model
from kvpush_lab.errors import LabError
from kvpush_lab.processes import run, wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, background_load
from kvpush_lab.scenarios.stage import count_failures, deployed, wait_for_split_requests
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.scenarios.wide_load import LONG_ANSWER_TOKENS, TIE, WideLoad, compare_with_one_rank
from kvpush_lab.stack import KVPUSH
from kvpush_operator.engines import Engine, engines_of
from kvpush_operator.views import pods

CLIENTS, STEADY_REQUESTS = 6, 200
NEVER = ("wrong_answers", "hung_requests", "failed_requests", "leaked_blocks", "pods_that_outlived_a_peer")
INVARIANTS = {
    **dict.fromkeys(NEVER, ("==", 0)),
    "split_share": (">=", 0.95),
    "engines_on_two_nodes": ("==", 3),
    "resumed_streams": (">=", 2),
    "verified": ("==", 2),
}
TARGETS = {
    "endpoint_imbalance": ("<=", 1.2),
}
IN_THEIR_ZONE = {"zone": "us-west-2a"}  # the small nodes'. Or the first pod might take the others to another


def _on_small_nodes(**parallelism: object) -> Manifest:
    nodes = {"hardware": {"gpusPerNode": 1}, "podTemplate": {"spec": {"nodeSelector": layout.SMALL_NODE_LABELS}}}
    return nodes | {"parallelism": parallelism}


# Each deployment's model and roles.
DEPLOYMENTS: dict[str, tuple[Model, dict[str, Manifest]]] = {
    "experts": (
        Model.MLA,
        {"prefill": {"parallelism": {"data": 2, "expert": True}}, "decode": _on_small_nodes(data=2, expert=True)},
    ),
    "dense": (Model.DENSE, {"prefill": _on_small_nodes(pipeline=2), "decode": _on_small_nodes(tensor=2)}),
}


@dataclass
class Story:
    kubectl: Kubectl
    name: str
    url: str
    load: WideLoad = field(default_factory=WideLoad)
    counts: Counter[str] = field(default_factory=Counter)
    imbalances: list[float] = field(default_factory=list)
    splittable: list[Exchange] = field(default_factory=list)  # sent while all was well

    def tell(self) -> None:
        spanning = [engine for engine in self._engines() if len({pod.spec.node_name for pod in engine.pods}) == 2]
        self.counts["engines_on_two_nodes"] += len(spanning)
        self._serve_steadily()
        for engine in spanning:
            with self._under_load(f"Kill {engine.pods[1].name}, and delete {engine.name} while they restart"):
                self._kill_second_pod(engine)
        with self._under_load("Roll every engine"):
            self.kubectl.patch("di", self.name, {"spec": {"engine": {"restartToken": "again"}}})
            deploy.wait_until_settled(self.kubectl, self.name, timeout=900)
        with step("Verify it"):
            report = run(KVPUSH, "verify", self.name, "-o", "json", env=self.kubectl.environment())
            self.counts["verified"] += json.loads(report)["passed"]
        self.counts["resumed_streams"] += round(self._of_routers("kvpush_router_resumed_streams_total"))

    def _serve_steadily(self) -> None:
        """An endpoint's load is the tokens that it worked on: those generated on decode, and computed on prefill."""

        def tokens(engine: Engine) -> list[float]:
            pages = (client.Scrape(endpoint.url or "") for endpoint in engine.endpoints)
            if engine.role is Role.DECODE:
                return [page.total("vllm:generation_tokens_total") for page in pages]
            return [page.total("vllm:prompt_tokens_by_source_total", source="local_compute") for page in pages]

        before = {engine.name: tokens(engine) for engine in self._engines()}
        with self._under_load("Serve steadily") as ended:
            wait_until(lambda: len(ended) >= STEADY_REQUESTS, "the requests", timeout=600, interval=1)
        self.splittable += [exchange for exchange in ended if exchange.prompt != self.load.repeated]
        for engine in (engine for engine in self._engines() if engine.shape.data > 1):
            worked = [now - then for now, then in zip(tokens(engine), before[engine.name], strict=True)]
            console.print(f"  tokens on each endpoint of {engine.name}: {worked}", markup=False)
            self.imbalances.append(max(worked) / mean(worked))

    def _kill_second_pod(self, engine: Engine) -> None:
        first, second = (Pod.find(self.kubectl, pod.name) for pod in engine.pods)

        def is_at_work() -> bool:
            """On decode, a long stream has just begun. On prefill, a handoff is under way."""
            running = [each for each in self.load.sent if not each.ended and each.prompt != self.load.repeated]
            if engine.role is Role.PREFILL:
                return any(not each.first_token for each in running)
            streams = (each.first_token or 0 for each in running if each.max_tokens == LONG_ANSWER_TOKENS)
            return any(time.monotonic() - began < 0.3 for began in streams)

        def has_ended() -> bool:
            with contextlib.suppress(LabError):
                return not first.processes()
            return True

        wait_until(is_at_work, "work for the fault to hit", timeout=120, interval=0.02)
        second.signal(signal.SIGKILL)
        with contextlib.suppress(LabError):
            wait_until(has_ended, "the other pod to end", timeout=5)
        self.counts["pods_that_outlived_a_peer"] += not has_ended()
        wait_until(lambda: Pod.find(self.kubectl, first.name).container_id != first.container_id, "a restart", 120)
        self.kubectl("delete", "pod", first.name)
        self.kubectl("wait", "--for=create", f"pod/{first.name}", "--timeout=60s")
        self.kubectl("wait", "--for=condition=Ready", f"pod/{first.name}", f"pod/{second.name}", "--timeout=600s")
        deploy.wait_until_settled(self.kubectl, self.name)

    @contextmanager
    def _under_load(self, title: str) -> Iterator[list[Exchange]]:
        """Looks for leaks after each step, since the next restart would hide them."""
        with step(title), background_load(self.url, self.load.next_request, CLIENTS) as ended:
            wait_for_split_requests(ended)
            yield ended
            wait_for_split_requests(ended)
        with contextlib.suppress(LabError):
            wait_until(lambda: not self._blocks_in_use(), "the caches to empty", timeout=40, interval=0.5)
        self.counts["leaked_blocks"] += self._blocks_in_use()

    def _blocks_in_use(self) -> int:
        pages = (client.Scrape(each.url or "") for engine in self._engines() for each in engine.endpoints)
        return round(sum(page.total("vllm:kv_cache_usage_perc") * TINY_CACHE_BLOCKS for page in pages))

    def _of_routers(self, metric: str) -> float:
        routers = deploy.pod_urls(self.kubectl, self.name, "router").values()
        return sum(client.Scrape(url).total(metric) for url in routers)

    def _engines(self) -> list[Engine]:
        return engines_of(map(pods.Pod.parse, deploy.engine_pods(self.kubectl, self.name)))


def wide(kubectl: Kubectl) -> Verdict:
    if not kubectl.get("node", layout.SMALL_NODES[0].name):
        raise LabError("the running cluster has no small nodes: remove it with `kvpush-lab down`")
    stories, gaps = list[Story](), list[float]()
    for name, (model, roles) in DEPLOYMENTS.items():
        console.print(f"The {name} model")
        with deployed(
            kubectl, deploy.always_split(deploy.lab_resource(name, model, placement=IN_THEIR_ZONE, **roles))
        ) as url:
            stories.append(Story(kubectl, name, url))
            stories[-1].tell()
        gaps += compare_with_one_rank(model, stories[-1].load.sent)

    exchanges = [exchange for story in stories for exchange in story.load.sent]
    splittable = [exchange for story in stories for exchange in story.splittable]
    figures: dict[str, object] = {
        "requests": len(exchanges),
        "wrong_answers": sum(gap > TIE for gap in gaps),
        "answers_that_broke_a_tie": sum(gap <= TIE for gap in gaps),
        "hung_requests": sum(exchange.end is End.HUNG for exchange in exchanges),
        "failed_requests": count_failures(exchanges),
        "endpoint_imbalance": round(max(each for story in stories for each in story.imbalances), 3),
        "split_share": round(mean(exchange.served == "split" for exchange in splittable), 3),
        **{name: sum(story.counts[name] for story in stories) for name in stories[0].counts},
        "longest_gap_seconds": round(max(exchange.longest_gap for exchange in exchanges), 1),
        "slowest_first_token_seconds": round(max(exchange.ttft for exchange in exchanges), 1),
    }
    return Verdict(figures, INVARIANTS, TARGETS)
