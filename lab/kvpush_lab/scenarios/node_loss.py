"""Takes nodes away from a deployment under checked load, and does nothing to help.

One resource goes through three faults, with the default `recovery.lostNodeSeconds`:

1. The node that holds its whole 1P1D is unplugged, and later plugged in again.
2. At 2P2D, a rollout gets stuck, and the node of the last old prefill engine is unplugged.
3. Only the kubelets lose the API server: first those of the engines' nodes, then the routers' too.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from kvpush_common import labels
from kvpush_common.router_contract import REPORT_ROUTE
from kvpush_connector.contract import QUARANTINED_BLOCKS_METRIC, Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster import layout
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios import faults
from kvpush_lab.scenarios.chaos_load import ChaosLoad
from kvpush_lab.scenarios.load import Exchange, background_load
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import count_failures, deployed, wait_for_split_requests
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.api.spec import Recovery
from kvpush_operator.views.nodes import OUT_OF_SERVICE_TAINT, Node
from kvpush_operator.views.pods import Pod

NAME = "loss"
NODES = {node.name: node for node in layout.NODES}
FIRST, SECOND = NODES["p5en-a1"], NODES["p5en-a2"]
PATIENCE_SECONDS = 200  # after which a person would step in
# Kubernetes would evict after five minutes, and a quarantine would last as long. Both are cut to fit the scenario.
EVICTION = {
    "key": "node.kubernetes.io/unreachable",
    "operator": "Exists",
    "effect": "NoExecute",
    "tolerationSeconds": 20,
}
QUARANTINE_SECONDS = 45
ZEROES = (
    "manual_steps",
    "wrong_answers",
    "failed_requests_with_a_survivor",
    "engines_killed_in_partition",
    "old_engines_used_after_return",
    "quarantined_blocks_at_end",
)
TARGETS = {"seconds_to_degraded": ("<=", 20), "seconds_to_replacement_pods": ("<=", 120)}
# The last shows that the quarantine was tried at all.
INVARIANTS = dict.fromkeys(ZEROES, ("==", 0)) | {"quarantined_blocks_at_most": (">=", 1)}


class Story:
    def __init__(self, kubectl: Kubectl, ended: list[Exchange]) -> None:
        self._kubectl, self._ended = kubectl, ended
        self.to_degraded: list[float] = []
        self.to_replacement: list[float] = []
        self.figures: dict[str, Any] = {"manual_steps": 0}
        self.outage = (0.0, 0.0)  # when no engine was left

    def lose_the_only_node(self) -> None:
        lost = self._engines()
        with step("Unplug the node of both engines"), self._node_lost(FIRST) as cut_at:
            deploy.wait_until_settled(self._kubectl, NAME)
            deploy.wait_for_routers(self._kubectl, NAME)
            self.outage = cut_at, time.monotonic()
            self.figures["seconds_to_serving_again"] = round(time.monotonic() - cut_at, 1)
        with step("Plug it in again, with the old engines still running"):
            used: set[str] = set()

            def have_stopped() -> bool:
                routers = deploy.pod_urls(self._kubectl, NAME, labels.ROUTER_ROLE).values()
                used.update(url for each in routers for url in client.request_json(each + REPORT_ROUTE)["endpoints"])
                return self._is_reachable(FIRST) and not any(client.try_json(f"{pod.url}/version") for pod in lost)

            wait_until(have_stopped, "the old engines to stop", PATIENCE_SECONDS)
            self.figures["old_engines_used_after_return"] = len(used & {pod.url for pod in lost})

    def lose_a_node_during_a_stuck_rollout(self) -> None:
        with step("Grow to 2P2D, and roll out engines that pass the preflight and never become ready"):
            self._edit(prefill={"replicas": 2}, decode={"replicas": 2})
            self._kubectl.patch("di", NAME, {"spec": {"engine": _with_gates([{"conditionType": "example.com/never"}])}})
            prefill, decode = self._part_the_old_engines()
        # The cut comes while a push is under way, so that decode has blocks which the lost engine may still write to.
        with step(f"Unplug {prefill.spec.node_name}, which has the last old prefill engine"), ExitStack() as stack:
            stack.enter_context(self._pod(prefill).slowed(self._pod(decode), megabits=2))
            wait_until(lambda: self._is_pushing(prefill), "a push", interval=0.05)
            with self._node_lost(NODES[prefill.spec.node_name or ""], note=self._note_quarantine):
                self._edit(engine=_with_gates(None))
                self._wait_for_no_quarantine()
                self._settle()
                stack.close()  # now, because the kubelet removes the slowed device as soon as its node is back
            wait_until(lambda: all(map(self._is_reachable, layout.NODES)), "the node to return", PATIENCE_SECONDS)

    def cut_off_the_kubelets(self) -> None:
        before = deploy.engine_containers(self._kubectl, NAME)
        with ExitStack() as cuts:
            with step("Cut off the kubelets of the engines' nodes, and restart the routers meanwhile"):
                marked_at = self._cut_off(cuts, FIRST, SECOND)
                console.print(deploy.wait_for_problem(self._kubectl, NAME, "NodeUnreachable"), markup=False)
                self._kubectl("rollout", "restart", f"deployment/{NAME}-router")
                self._kubectl("rollout", "status", f"deployment/{NAME}-router", "--timeout=120s")
            with step("Cut off the other kubelets too"):
                self._cut_off(cuts, *(node for node in layout.NODES if node not in (FIRST, SECOND)))
                wait_for_split_requests(self._ended)
                ends_at = marked_at + Recovery().lost_node_seconds + 20  # well after the operator could have acted
                time.sleep(max(0, ends_at - time.monotonic()))
        with step("Restore them"):
            wait_until(lambda: all(pod.is_ready for pod in self._engines()), "the kubelets to report", 300, interval=1)
            self._settle()
        self.figures["engines_killed_in_partition"] = len(before - deploy.engine_containers(self._kubectl, NAME))

    @contextmanager
    def _node_lost(self, node: layout.Node, note: Callable[[], None] = lambda: None) -> Iterator[float]:
        """Unplugs the node, and enters the block once its engines have replacements. It yields the time of the cut."""
        lost = [pod for pod in self._engines() if pod.spec.node_name == node.name]

        def is_named() -> bool:
            degraded = deploy.current_conditions(self._kubectl, NAME)["Degraded"]
            return bool(degraded["status"] == "True" and node.name in degraded["message"])

        def are_replaced() -> bool:
            note()
            elsewhere = {pod.name for pod in self._engines() if pod.spec.node_name not in (None, node.name)}
            return all(pod.name in elsewhere for pod in lost)

        cut_at = time.monotonic()
        with faults.unplugged(node), ExitStack() as undo:
            wait_until(is_named, "the status to name the node", PATIENCE_SECONDS, interval=0.5)
            self.to_degraded.append(round(time.monotonic() - cut_at, 1))
            console.print(deploy.current_conditions(self._kubectl, NAME)["Degraded"]["message"], markup=False)
            try:
                wait_until(are_replaced, "replacements", PATIENCE_SECONDS, interval=1)
            except LabError:
                self.figures["manual_steps"] += 1
                self._kubectl("taint", "node", node.name, f"{OUT_OF_SERVICE_TAINT}=lab:NoExecute")
                undo.callback(self._kubectl, "taint", "node", node.name, f"{OUT_OF_SERVICE_TAINT}-")
                wait_until(are_replaced, "replacements", PATIENCE_SECONDS, interval=1)
            self.to_replacement.append(round(time.monotonic() - cut_at, 1))
            yield cut_at

    def _part_the_old_engines(self) -> tuple[Pod, Pod]:
        """Waits for the rollout to leave one old engine in each role, and moves prefill if they share a node."""

        def old_pair() -> list[Pod] | None:
            pods = self._engines()
            ready = sorted((pod for pod in pods if pod.is_ready), key=lambda pod: pod.role != Role.PREFILL)
            return ready if len(ready) == 2 and len(pods) == 4 and not any(pod.is_terminating for pod in pods) else None

        prefill, decode = wait_until(old_pair, "the rollout to stop", PATIENCE_SECONDS, interval=1)
        if (node := prefill.spec.node_name) and node == decode.spec.node_name:
            with cordoned(self._kubectl, node):
                self._kubectl("delete", "pod", prefill.name)
                prefill, decode = wait_until(old_pair, "prefill to come back", PATIENCE_SECONDS, interval=1)
        wait_for_split_requests(self._ended)
        return prefill, decode

    def _cut_off(self, cuts: ExitStack, *nodes: layout.Node) -> float:
        """Returns the time at which Kubernetes had given up on them all."""
        for node in nodes:
            cuts.enter_context(faults.kubelet_cut_off(self._kubectl, node))
        wait_until(lambda: not any(map(self._is_reachable, nodes)), "Kubernetes to notice", 120, interval=1)
        return time.monotonic()

    def _note_quarantine(self) -> None:
        self.figures["quarantined_blocks_at_most"] = max(
            self._quarantined(), self.figures.get("quarantined_blocks_at_most", 0)
        )

    def _wait_for_no_quarantine(self) -> None:
        with suppress(LabError):
            wait_until(lambda: not self._quarantined(), "the quarantine to end", PATIENCE_SECONDS, interval=2)
        self.figures["quarantined_blocks_at_end"] = self._quarantined()

    def _quarantined(self) -> float:
        decodes = (pod.url for pod in self._engines() if pod.role == Role.DECODE and pod.is_ready and pod.url)
        return sum(client.Scrape(url).total(QUARANTINED_BLOCKS_METRIC) for url in decodes)

    def _is_pushing(self, prefill: Pod) -> bool:
        return bool(client.Scrape(prefill.url or "").total("vllm:kv_cache_usage_perc"))

    def _edit(self, **spec: Any) -> None:
        self._kubectl.patch("di", NAME, {"spec": spec})
        self._settle()

    def _settle(self) -> None:
        deploy.wait_until_settled(self._kubectl, NAME)
        wait_for_split_requests(self._ended)

    def _engines(self) -> list[Pod]:
        return list(map(Pod.parse, deploy.engine_pods(self._kubectl, NAME)))

    def _pod(self, pod: Pod) -> faults.Pod:
        return faults.Pod.find(self._kubectl, pod.name)

    def _is_reachable(self, node: layout.Node) -> bool:
        return not Node.parse(self._kubectl.get("node", node.name)).is_unreachable


def _with_gates(gates: list[dict[str, str]] | None) -> dict[str, Any]:
    return {"podTemplate": {"spec": {"readinessGates": gates}}}


@contextmanager
def cordoned(kubectl: Kubectl, node: str) -> Iterator[None]:
    kubectl("cordon", node)
    try:
        yield
    finally:
        kubectl("uncordon", node)


def node_loss(kubectl: Kubectl) -> Verdict:
    spec: dict[str, Any] = {
        "placement": {"zone": "us-west-2a"},
        "engine": {"podTemplate": {"spec": {"tolerations": [EVICTION]}}},
        "recovery": {"quarantineSeconds": QUARANTINE_SECONDS},
    }
    with ExitStack() as stack:
        with cordoned(kubectl, SECOND.name):  # or the two engines would be spread
            url = stack.enter_context(
                deployed(kubectl, deploy.always_split(deploy.lab_resource(NAME, Model.PACED, (), **spec)))
            )
        exchanges = stack.enter_context(background_load(url, ChaosLoad().next_streamed_chat, clients=3))
        story = Story(kubectl, exchanges)
        wait_for_split_requests(exchanges)
        story.lose_the_only_node()
        story.lose_a_node_during_a_stuck_rollout()
        story.cut_off_the_kubelets()
    began, ended = story.outage
    with_a_survivor = [each for each in exchanges if each.ended < began or each.began > ended]
    figures = story.figures | {
        "seconds_to_degraded": max(story.to_degraded),
        "seconds_to_replacement_pods": max(story.to_replacement),
        "each_loss": {"to_degraded": story.to_degraded, "to_replacement_pods": story.to_replacement},
        "requests_with_a_survivor": len(with_a_survivor),
        "failed_requests_with_a_survivor": count_failures(with_a_survivor),
        "wrong_answers": count_wrong_answers(exchanges),
    }
    return Verdict(figures, INVARIANTS, TARGETS)
