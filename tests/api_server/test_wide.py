"""Engines of several pods, with the real scheduler, StatefulSet controller and disruption controller."""

from collections import defaultdict
from contextlib import contextmanager

import yaml

from kvpush_common import labels
from kvpush_lab import paths
from kvpush_lab.cluster.layout import Node
from kvpush_lab.processes import run, wait_until
from kvpush_lab.stack import KVPUSH
from kvpush_operator.api.profiles import NETWORK_LAYER_LABELS
from kvpush_operator.views.pods import Pod
from tests.support.cluster_state import ENGINES, engine_uids, events, reason, settle
from tests.support.pretend_nodes import PretendKubelet, add_nodes
from tests.support.resources import pretend_resource

TWO_NODES = {"parallelism": {"data": 16, "expert": True}}
ONLY_DECODE = {"prefill": {"replicas": 0}, "placement": {"zone": "us-west-2c"}}


@contextmanager
def more_nodes(kubectl, count, zone="c"):
    """Adds P5en nodes, and yields the leaf of each. Two share a leaf."""
    nodes = [Node(20 + n, f"extra-{n}", zone) for n in range(count)]
    leaves = {node.name: f"leaf-{n // 2}" for n, node in enumerate(nodes)}
    add_nodes(kubectl, nodes)
    try:
        for name, leaf in leaves.items():
            kubectl.patch("node", name, {"metadata": {"labels": {NETWORK_LAYER_LABELS[2]: leaf}}})
        yield leaves
    finally:
        kubectl("delete", "node", *leaves)


def pods(kubectl, selector=ENGINES):
    return list(map(Pod.parse, kubectl.items("pods", selector)))


def test_the_scheduler_places_the_rendered_deepseek_deployment_with_no_operator(kubectl, tmp_path):
    wider = yaml.safe_load((paths.CHECKOUT / "examples/big-models/deepseek-r1.yaml").read_text())
    wider["spec"]["prefill"]["replicas"] = 2
    wider["spec"]["decode"] |= TWO_NODES
    (file := tmp_path / "wider.yaml").write_text(yaml.safe_dump(wider))
    with more_nodes(kubectl, 2, zone="a"):
        kubectl("cordon", "p5en-b1")  # or the first pod might land in the zone that has one node
        try:
            kubectl("apply", "-f", "-", stdin=run(KVPUSH, "render", "-f", file))
            wait_until(lambda: len({pod.spec.node_name for pod in pods(kubectl)} - {None}) == 4, "four nodes")
        finally:
            kubectl("uncordon", "p5en-b1")
        assert sorted((pod.role, pod.gpus) for pod in pods(kubectl)) == [("decode", 8)] * 2 + [("prefill", 8)] * 2


def test_engines_are_placed_on_one_leaf_and_are_counted_drained_scaled_and_rolled_whole(kubectl, eventually):
    with more_nodes(kubectl, 6) as leaves:
        kubectl.apply(pretend_resource(decode=TWO_NODES, **ONLY_DECODE))
        settle(kubectl, eventually)
        kubectl.patch("di", "qwen", {"spec": {"decode": {"replicas": 2}}})
        settle(kubectl, eventually)
        used = defaultdict(set)
        for pod in pods(kubectl):
            used[pod.label(labels.ENGINE)].add(leaves[pod.spec.node_name])
        assert [len(each) for each in used.values()] == [1, 1]
        status = kubectl.get("di", "qwen")["status"]["decode"]
        assert (status["summary"], status["podsPerEngine"], status["readyEndpoints"]) == ("2/2", 2, 32)
        assert "decode 2/2 of 2 pods each ready" in run(
            KVPUSH, "status", "qwen", "-n", kubectl.namespace, env=kubectl.environment()
        )
        assert len(pods(kubectl, kubectl.get("inferencerole", "qwen-decode")["status"]["selector"])) == 2
        eventually(lambda: kubectl.get("pdb", "qwen-decode")["status"]["disruptionsAllowed"] == 1)

        old, kubelet = engine_uids(kubectl), PretendKubelet(kubectl, starts=lambda pod: False)
        kubectl.patch("di", "qwen", {"spec": {"decode": {"parallelism": {"data": 24}}}})
        eventually(lambda: len(engine_uids(kubectl) - old) == 3, kubelet)
        assert len({pod.label(labels.ENGINE) for pod in pods(kubectl) if pod.uid in old}) == 1
        assert len(engine_uids(kubectl) & old) == 2
        eventually(lambda: kubectl.get("pdb", "qwen-decode")["spec"].get("minAvailable") == 2)  # the one that serves
        settle(kubectl, eventually)
        assert (len(engine_uids(kubectl)), kubectl.get("di", "qwen")["status"]["decode"]["readyEndpoints"]) == (6, 48)


def test_a_revision_whose_engine_has_more_pods_than_there_are_nodes_stops_nothing(kubectl, eventually):
    with more_nodes(kubectl, 2):
        kubectl.apply(pretend_resource(decode=TWO_NODES, **ONLY_DECODE))
        settle(kubectl, eventually)
        old = engine_uids(kubectl)
        kubectl.patch("di", "qwen", {"spec": {"decode": {"parallelism": {"data": 24}}}})
        eventually(lambda: reason(kubectl, "Degraded") == "InsufficientGPUs", PretendKubelet(kubectl))
        assert old <= engine_uids(kubectl)


def test_two_half_placed_engines_of_two_resources_do_not_wait_for_each_other_for_ever(kubectl, eventually):
    def placed(name):
        return [pod for pod in pods(kubectl, f"{ENGINES},{labels.INSTANCE}={name}") if pod.spec.node_name]

    with more_nodes(kubectl, 4):
        names = ["one", "two"]
        kubectl.apply(*(pretend_resource(name, decode=TWO_NODES, **ONLY_DECODE) for name in names))
        eventually(lambda: all(reason(kubectl, "Ready", name) == "Serving" for name in names), PretendKubelet(kubectl))
        for pod in (placed(name)[1] for name in names):
            kubectl("cordon", pod.spec.node_name)
            kubectl("delete", "pod", pod.name, "--force")
        eventually(lambda: [len(placed(name)) for name in names] == [1, 1])
        eventually(lambda: sorted(len(placed(name)) for name in names) == [0, 2], PretendKubelet(kubectl))
        assert sum(len(events(kubectl, "GaveUpNodes", name)) for name in names) == 1
        kubectl("uncordon", *(f"extra-{n}" for n in range(4)))
        eventually(lambda: all(len(placed(name)) == 2 for name in names), PretendKubelet(kubectl))
