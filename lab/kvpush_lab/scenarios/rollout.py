"""Upgrades a deployment from the first release, then edits, scales, drains and moves it, under checked load."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvpush_common import labels
from kvpush_connector.contract import IDENTITY_ROUTE, Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import Exchange, background_load, random_tokens
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import count_failures, deployed, wait_for_split_requests
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.views.pods import Pod

NAME = "rollout"
# Four such engines fill the first zone, and two fill the second.
HALF_A_NODE = {"resources": {"limits": {"nvidia.com/gpu": 4}}}
PROMISES = (
    "failed_requests",
    "wrong_answers",
    "cross_key_pairs",
    "unsafe_engines_after_upgrade",
    "engines_stopped_for_no_node",
)
STUCK_POD_SECONDS = 30  # so that the drain does not wait for ten minutes


class Story:
    def __init__(self, kubectl: Kubectl, ended: list[Exchange]) -> None:
        self._kubectl, self._ended = kubectl, ended
        self.keys: dict[str, str] = {}  # by StatefulSet
        self.stopped_for_nothing: int | None = None  # engines, for a revision that fits no node
        self._note_keys()

    def tell(self) -> int:
        """Returns how many of the first release's engines outlasted the upgrade, which should roll them all."""
        left = self._upgrade_the_operator()
        self._edit("Move to the newest vLLM at 2P2D, with no spare GPU", engine={"image": images.VLLM})
        self._break_and_revert()
        self._edit("Scale down to 1P1D", prefill={"replicas": 1}, decode={"replicas": 1})
        self._edit("Scale up to 1P2D", decode={"replicas": 2})
        self._edit("Scale down to 1P1D", decode={"replicas": 1})
        with self._drained_node():
            self._settle()
        self._edit("Move to another zone", placement={"zone": "us-west-2b"})
        self._edit("Change the pairing key at 1P1D, with no spare GPU", engine={"restartToken": "again"})
        with step("Restart the routers"):
            self._kubectl("rollout", "restart", f"deployment/{NAME}-router")
            self._wait_for_routers()
        return left

    def _edit(self, title: str, **spec: Any) -> None:
        with step(title):
            self._patch(**spec)
            self._settle()

    def _break_and_revert(self) -> None:
        engine = self._kubectl.get("di", NAME)["spec"]["engine"]
        with step("Ask for nodes that do not exist"):
            before = deploy.engine_containers(self._kubectl, NAME)
            self._patch(engine={"podTemplate": {"spec": {"nodeSelector": {"pool": "oops"}}}})
            console.print(deploy.wait_for_problem(self._kubectl, NAME, "NoMatchingNode"), markup=False)
            self.stopped_for_nothing = len(before - deploy.engine_containers(self._kubectl, NAME))
        with step("Roll out a revision whose cache is too small to start"):
            broken = {"podTemplate": None, "args": [*engine["args"], "--kv-cache-memory-bytes=16M"]}
            self._patch(engine=broken, recovery={"stuckPodSeconds": STUCK_POD_SECONDS})
            console.print(deploy.wait_for_problem(self._kubectl, NAME, "OutOfMemory"), markup=False)
        with self._drained_node():
            pass
        self._edit("Revert it", engine={"args": engine["args"]})

    @contextmanager
    def _drained_node(self) -> Iterator[None]:
        """Drains a node that has a ready engine, and keeps it cordoned within the block."""
        pods = map(Pod.parse, deploy.engine_pods(self._kubectl, NAME))
        node = next(pod.spec.node_name for pod in pods if pod.is_ready and pod.spec.node_name)
        with step(f"Drain {node}"):
            try:
                self._kubectl("drain", node, "--delete-emptydir-data", "--timeout=400s")
                yield
            finally:
                self._kubectl("uncordon", node)

    def _upgrade_the_operator(self) -> int:
        def router_image() -> str:
            template = self._kubectl.get("deployment", f"{NAME}-router")["spec"]["template"]
            return str(template["spec"]["containers"][0]["image"])

        with step(f"Upgrade from {router_image()}"):
            engine = next(iter(deploy.pod_urls(self._kubectl, NAME, Role.DECODE).values()))
            if "layout" in client.request_json(engine + IDENTITY_ROUTE):
                raise LabError("the engines run today's connector, so this would be no upgrade")
            before = deploy.engine_containers(self._kubectl, NAME)
            deploy.install_chart(self._kubectl, "--wait", "--timeout=200s")
            wait_until(lambda: router_image().endswith(images.KVPUSH_TAG), "the new operator to lead", interval=1)
            self._wait_for_routers()
            return len(before & deploy.engine_containers(self._kubectl, NAME))

    def _patch(self, **spec: Any) -> None:
        self._kubectl.patch("di", NAME, {"spec": spec})

    def _wait_for_routers(self) -> None:
        self._kubectl("rollout", "status", f"deployment/{NAME}-router", "--timeout=300s")
        self._settle()

    def _settle(self) -> None:
        deploy.wait_until_settled(self._kubectl, NAME, timeout=600)
        self._note_keys()
        wait_for_split_requests(self._ended)

    def _note_keys(self) -> None:
        for each in self._kubectl.items("statefulsets", f"{labels.INSTANCE}={NAME}"):
            self.keys[each["metadata"]["name"]] = each["metadata"]["labels"][labels.PAIRING_KEY]


def rollout(kubectl: Kubectl) -> Verdict:
    two = HALF_A_NODE | {"replicas": 2}
    settings: dict[str, Any] = {"placement": {"zone": "us-west-2a"}, "router": {"minRemotePrefillTokens": 0}}
    settings["engine"] = {"image": images.OLDER_VLLM}
    with (
        deployed(kubectl, deploy.lab_resource(NAME, Model.PACED, (), prefill=two, decode=two, **settings)) as url,
        background_load(url, _requests(), clients=4) as exchanges,
    ):
        story = Story(kubectl, exchanges)
        left = story.tell()

    def key_of(pod: str) -> str:
        return story.keys[pod.rpartition("-")[0]]

    split = [exchange for exchange in exchanges if exchange.served == "split"]
    figures: dict[str, object] = {
        "requests": len(exchanges),
        "failed_requests": count_failures(exchanges),
        "wrong_answers": count_wrong_answers(exchanges),
        "cross_key_pairs": sum(key_of(exchange.prefill) != key_of(exchange.engine) for exchange in split),
        "unsafe_engines_after_upgrade": left,
        "engines_stopped_for_no_node": story.stopped_for_nothing,
        "served_on_one_engine": len(exchanges) - len(split),
        "slowest_first_token_seconds": round(max(exchange.ttft for exchange in exchanges), 1),
    }
    return Verdict(figures, dict.fromkeys(PROMISES, ("==", 0)))


def _requests() -> Callable[[], Exchange]:
    """Makes the load. Some streams outlast the pause before SIGTERM, so that engines and routers have to drain."""
    chance = random.Random(1)
    return lambda: Exchange(random_tokens(chance, chance.choice((40, 300, 700))), chance.choice((4, 8, 16, 32, 200)))
