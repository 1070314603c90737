"""Edits, scales, drains, moves and upgrades a deployment, under checked streaming load."""

import random
from collections.abc import Callable
from typing import Any

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_lab import deploy
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import End, Exchange, background_load, random_tokens
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import Verdict, deployed

NAME = "rollout"
# Four such engines fill the first zone, and two fill the second.
HALF_A_NODE = {"resources": {"limits": {"nvidia.com/gpu": 4}}}
PROMISES = ("failed_requests", "wrong_answers", "cross_key_pairs", "engine_restarts_on_upgrade")


class Story:
    def __init__(self, kubectl: Kubectl, ended: list[Exchange]) -> None:
        self._kubectl, self._ended = kubectl, ended
        self.keys: dict[str, str] = {}  # by StatefulSet
        self._note_keys()

    def tell(self) -> int:
        """Returns how many engines the operator's upgrade restarted."""
        self._edit("Change the pairing key at 2P2D, with no spare GPU", model={"revision": "second"})
        self._break_and_revert()
        self._edit("Scale down to 1P1D", prefill={"replicas": 1}, decode={"replicas": 1})
        self._edit("Scale up to 1P2D", decode={"replicas": 2})
        self._edit("Scale down to 1P1D", decode={"replicas": 1})
        self._drain_a_node()
        self._edit("Move to another zone", placement={"zone": "us-west-2b"})
        self._edit("Change the pairing key at 1P1D, with no spare GPU", engine={"restartToken": "again"})
        with step("Restart the routers"):
            self._kubectl("rollout", "restart", f"deployment/{NAME}-router")
            self._wait_for_routers()
        return self._upgrade_the_operator()

    def _edit(self, title: str, **spec: Any) -> None:
        with step(title):
            self._kubectl.patch("di", NAME, {"spec": spec})
            self._settle()

    def _break_and_revert(self) -> None:
        working = self._kubectl.get("di", NAME)["spec"]["engine"]["args"]
        with step("Roll out a revision whose cache is too small to start"):
            self._kubectl.patch("di", NAME, {"spec": {"engine": {"args": [*working, "--kv-cache-memory-bytes=16M"]}}})

            def complaint() -> str | None:
                degraded = deploy.current_conditions(self._kubectl, NAME).get("Degraded", {})
                return degraded["message"] if degraded.get("reason") == "OutOfMemory" else None

            console.print(wait_until(complaint, "the status to say why", timeout=300, interval=1), markup=False)
        self._edit("Revert it", engine={"args": working})

    def _drain_a_node(self) -> None:
        node = self._engine_pods()[0]["spec"]["nodeName"]
        with step(f"Drain {node}"):
            try:
                self._kubectl("drain", node, "--delete-emptydir-data", "--timeout=400s")
                self._settle()
            finally:
                self._kubectl("uncordon", node)

    def _upgrade_the_operator(self) -> int:
        def containers() -> set[str]:
            return {pod["status"]["containerStatuses"][0]["containerID"] for pod in self._engine_pods()}

        def router_image() -> str:
            template = self._kubectl.get("deployment", f"{NAME}-router")["spec"]["template"]
            return str(template["spec"]["containers"][0]["image"])

        with step("Upgrade the operator"):
            before = containers()
            deploy.install_chart(self._kubectl, f"--set=image.tag={images.NEXT_TAG}", "--wait", "--timeout=200s")
            wait_until(lambda: router_image().endswith(images.NEXT_TAG), "the new operator to lead", interval=1)
            self._wait_for_routers()
            return len(before - containers())

    def _wait_for_routers(self) -> None:
        self._kubectl("rollout", "status", f"deployment/{NAME}-router", "--timeout=300s")
        self._settle()

    def _settle(self) -> None:
        deploy.wait_until_settled(self._kubectl, NAME, timeout=600)
        self._note_keys()
        seen = len(self._ended)
        wait_until(lambda: sum(each.served == "split" for each in self._ended[seen:]) >= 8, "split requests", 120)

    def _note_keys(self) -> None:
        for each in self._kubectl.items("statefulsets", f"{labels.INSTANCE}={NAME}"):
            self.keys[each["metadata"]["name"]] = each["metadata"]["labels"][labels.PAIRING_KEY]

    def _engine_pods(self) -> list[Any]:
        return self._kubectl.items("pods", f"{labels.INSTANCE}={NAME},{labels.ROLE} in ({','.join(Role)})")


def rollout(kubectl: Kubectl) -> Verdict:
    two = HALF_A_NODE | {"replicas": 2}
    settings = {"placement": {"zone": "us-west-2a"}, "router": {"minRemotePrefillTokens": 0}}
    with (
        deployed(kubectl, deploy.lab_resource(NAME, Model.PACED, (), prefill=two, decode=two, **settings)) as url,
        background_load(url, _requests(), clients=4) as exchanges,
    ):
        story = Story(kubectl, exchanges)
        restarts = story.tell()

    def key_of(pod: str) -> str:
        return story.keys[pod.rpartition("-")[0]]

    failed = [exchange for exchange in exchanges if exchange.end is not End.COMPLETE]
    for exchange in failed[:10]:
        console.print(f"{exchange.end}: {exchange.served} {exchange.engine} {exchange.error}", markup=False)
    split = [exchange for exchange in exchanges if exchange.served == "split"]
    figures: dict[str, object] = {
        "requests": len(exchanges),
        "failed_requests": len(failed),
        "wrong_answers": count_wrong_answers(exchanges),
        "cross_key_pairs": sum(key_of(exchange.prefill) != key_of(exchange.engine) for exchange in split),
        "engine_restarts_on_upgrade": restarts,
        "served_on_one_engine": len(exchanges) - len(split),
        "slowest_first_token_seconds": round(max(exchange.ttft for exchange in exchanges), 1),
    }
    return Verdict(figures, dict.fromkeys(PROMISES, ("==", 0)))


def _requests() -> Callable[[], Exchange]:
    """Makes the load. Some streams outlast the pause before SIGTERM, so that engines and routers have to drain."""
    chance = random.Random(1)
    return lambda: Exchange(random_tokens(chance, chance.choice((40, 300, 700))), chance.choice((4, 8, 16, 32, 200)))
