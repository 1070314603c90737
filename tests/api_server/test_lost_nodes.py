"""Lost nodes and partitions, with the real controllers and scheduler. The nodes and the pods' answers are pretended."""

import json
from contextlib import contextmanager

import msgspec
import pytest

from kvpush_common import kinds
from kvpush_common.router_contract import REPORT_ROUTE, Contact, RouterReport
from kvpush_connector.contract import METRICS_ROUTE
from kvpush_lab.client import Scrape
from kvpush_lab.cluster import layout
from kvpush_lab.pretend_pods import pod_address, pretend_pods
from kvpush_operator.observe.nodes import FRESH_SECONDS
from kvpush_operator.views.nodes import KARPENTER_FINALIZER, OUT_OF_SERVICE_TAINT
from kvpush_operator.views.pods import Pod
from tests.support.cluster_state import ENGINES, engine_uids, events, message, reason, settle
from tests.support.pretend_nodes import PretendKubelet, add_nodes
from tests.support.resources import pretend_resource

# The operator keeps a node's state for seconds. With a shorter wait, one test's lost node could cost the next its pod.
LOST_SECONDS = FRESH_SECONDS[kinds.NODE] + 1
SPEC = {"placement": {"zone": "us-west-2a"}, "recovery": {"lostNodeSeconds": LOST_SECONDS}}
UNREACHABLE = "node.kubernetes.io/unreachable"


def pods(kubectl, selector=ENGINES):
    return sorted(map(Pod.parse, kubectl.items("pods", selector)), key=lambda pod: pod.role)


@contextmanager
def unreachable(kubectl, node):
    """Does what the node controller would. Yields a kubelet for the other nodes."""

    def report(status):
        kubectl.patch(
            "node", node, {"status": {"conditions": [{"type": "Ready", "status": status}]}}, "--subresource=status"
        )

    taints = kubectl.get("node", node)["spec"]["taints"]
    report("Unknown")
    kubectl("taint", "node", node, f"{UNREACHABLE}:NoSchedule")
    try:
        for pod in pods(kubectl):
            if pod.spec.node_name == node:
                PretendKubelet(kubectl).report(pod.name, {"conditions": [{"type": "Ready", "status": "False"}]})
        yield PretendKubelet(kubectl, lost_node=node)
    finally:
        report("True")
        kubectl.patch("node", node, {"spec": {"taints": taints}})


@pytest.fixture
def answering(kubectl, eventually):
    """A 1P1D whose pods have addresses. It yields their server, and a function that sets the routers' report."""
    kubectl.apply(pretend_resource(**SPEC))
    settle(kubectl, eventually)
    addresses = {pod.name: pod_address(n) for n, pod in enumerate(pods(kubectl, ""))}
    with pretend_pods(list(addresses.values())) as server:
        for name, address in addresses.items():
            started = [{"name": "vllm", "image": "", "imageID": "", "ready": True, "started": True, "restartCount": 0}]
            PretendKubelet(kubectl).report(name, {"podIP": address, "containerStatuses": started})

        def say(decode, prefill, refusal=None):
            report = RouterReport(refusal, dict(zip((pod.url for pod in engines), (decode, prefill), strict=True)))
            server.pages |= {(address, REPORT_ROUTE): msgspec.json.encode(report) for address in addresses.values()}

        engines = pods(kubectl)
        say(Contact.SERVING, Contact.SERVING)
        yield server, say


def test_engines_are_spread_and_a_lost_nodes_pods_hold_up_no_suspend(kubectl, eventually):
    kubectl.apply(pretend_resource(**SPEC))
    settle(kubectl, eventually)
    decode, prefill = pods(kubectl)
    assert decode.spec.node_name != prefill.spec.node_name
    with unreachable(kubectl, decode.spec.node_name) as kubelet:
        kubectl.apply(pretend_resource(**SPEC, suspend=True))
        eventually(lambda: reason(kubectl, "Progressing") == "UpToDate" and not pods(kubectl), kubelet)


def test_a_partition_is_left_alone_until_the_engine_falls_silent_and_the_taint_is_proof(kubectl, eventually, answering):
    (server, say), (decode, prefill) = answering, pods(kubectl)
    with unreachable(kubectl, prefill.spec.node_name) as kubelet:
        eventually(lambda: reason(kubectl, "Degraded") == "NodeUnreachable")
        rounds = server.requests[REPORT_ROUTE]
        eventually(lambda: server.requests[REPORT_ROUTE] >= rounds + 8)  # which takes longer than lostNodeSeconds
        assert (reason(kubectl, "Ready"), engine_uids(kubectl)) == ("Serving", {decode.uid, prefill.uid})
        assert kubectl.get("service", "qwen-prefill")["spec"]["publishNotReadyAddresses"]
        assert kubectl.get("pdb", "qwen-engines")["spec"]["unhealthyPodEvictionPolicy"] == "IfHealthyBudget"
        assert [each.toleration_seconds for each in pods(kubectl)[1].spec.tolerations if each.key == UNREACHABLE] == [
            None
        ]

        say(Contact.SERVING, Contact.SILENT)
        eventually(lambda: [pod.uid != prefill.uid for pod in pods(kubectl) if pod.is_ready] == [True, True], kubelet)
        assert prefill.spec.node_name in events(kubectl, "LostPodRemoved")[0]["message"]
        assert not server.posted  # it may still write
        restarts = eventually(lambda: kubectl.get("di", "qwen")["status"].get("restarts"))
        assert [(each["pod"], each["reason"]) for each in restarts["latest"]] == [(prefill.name, "NodeLost")]

        kubectl("taint", "node", prefill.spec.node_name, f"{OUT_OF_SERVICE_TAINT}:NoSchedule")
        eventually(lambda: server.posted)
        assert [(to, json.loads(body)["pod_uid"]) for to, body in server.posted] == [
            (decode.status.pod_ip, prefill.uid)
        ]


def test_an_outage_that_only_the_routers_see_is_reported(kubectl, eventually, operator, answering):
    _, say = answering
    say(Contact.SILENT, Contact.SILENT, "No engine is ready.")
    eventually(lambda: Scrape(operator.url).total("kvpush_resource_down", namespace=kubectl.namespace))
    eventually(lambda: reason(kubectl, "Degraded") == "PodUnreachable")  # a node's earlier state is kept for seconds
    assert all(pod.spec.node_name in message(kubectl, "Degraded") for pod in pods(kubectl))
    say(Contact.SERVING, Contact.SERVING)
    eventually(lambda: (reason(kubectl, "Ready"), reason(kubectl, "Degraded")) == ("Serving", "AsExpected"))


@pytest.mark.parametrize("proof", ["an Event", pytest.param("a finalizer", marks=pytest.mark.qualify)])
def test_a_deleted_node_is_proof_only_if_its_instance_went_first(kubectl, admin, eventually, answering, proof):
    (server, _), (_, prefill) = answering, pods(kubectl)
    name = prefill.spec.node_name
    kubectl.patch("node", name, {"metadata": {"finalizers": [KARPENTER_FINALIZER] * (proof == "a finalizer")}})
    node = {"kind": "Node", "name": name, "uid": kubectl.get("node", name)["metadata"]["uid"]}

    def wait_until_it_has_read_the_node_again():
        rounds = server.requests[REPORT_ROUTE]
        eventually(lambda: server.requests[REPORT_ROUTE] >= rounds + 8)

    with unreachable(kubectl, name):
        eventually(lambda: reason(kubectl, "Degraded") == "NodeUnreachable")
        kubectl("delete", "node", name, "--wait=false")
        try:
            wait_until_it_has_read_the_node_again()
            assert not server.posted
            if proof == "a finalizer":
                kubectl.patch("node", name, {"metadata": {"finalizers": None}})
            else:
                said = {"reason": "DeletingNode", "source": {"component": "cloud-node-lifecycle-controller"}}
                admin.apply(
                    {"apiVersion": "v1", "kind": "Event", "metadata": {"name": name}, "involvedObject": node, **said}
                )
            eventually(lambda: server.posted)
        finally:
            add_nodes(admin, [each for each in layout.NODES if each.name == name])
    wait_until_it_has_read_the_node_again()  # or it takes the next test's pod for one on a deleted node


def test_a_quarantine_that_does_not_end_restarts_its_engine_alone(kubectl, eventually, answering):
    (server, _), (decode, prefill) = answering, pods(kubectl)
    kubectl.patch("di", "qwen", {"spec": {"recovery": {"quarantineSeconds": 2}}})
    server.pages[decode.status.pod_ip, METRICS_ROUTE] = b"kvpush_quarantined_blocks 12.0\n"
    server.pages[prefill.status.pod_ip, METRICS_ROUTE] = b"kvpush_quarantined_blocks 0.0\n"
    eventually(lambda: events(kubectl, "QuarantineRestart"))
    assert [pod.is_terminating for pod in pods(kubectl)] == [True, False]
    restarts = eventually(lambda: kubectl.get("di", "qwen")["status"].get("restarts"))
    assert [(each["pod"], each["reason"]) for each in restarts["latest"]] == [(decode.name, "QuarantineRestart")]
