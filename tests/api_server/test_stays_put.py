"""What must not move or stop: a resource's zone and commit, a node drain, and the operator itself."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgspec

from kvpush_common import kinds, labels
from kvpush_connector.contract import IDENTITY_ROUTE, Connector, Identity
from kvpush_lab.hostile import apply_hostile_resources
from kvpush_lab.pretend_pods import pod_address, pretend_pods
from kvpush_lab.processes import run
from kvpush_lab.stack import KVPUSH
from kvpush_operator.views.pods import Pod
from tests.support.cluster_state import ENGINES, events, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import pretend_resource

FIRST, SECOND = "1" * 40, "2" * 40
WHOLE_NODES = {role: {"parallelism": {"tensor": 8}} for role in ("prefill", "decode")}


def engines(kubectl):
    return sorted(map(Pod.parse, kubectl.items("pods", ENGINES)), key=lambda pod: pod.role)


def test_an_edit_keeps_the_zone_and_the_commit_and_an_engine_with_another_is_restarted(kubectl, eventually):
    kubectl("cordon", "p5en-b1")
    try:
        kubectl.apply(pretend_resource(**WHOLE_NODES))
        settle(kubectl, eventually)
    finally:
        kubectl("uncordon", "p5en-b1")
    with pretend_pods([pod_address(0), pod_address(1)]) as server:
        for n, (pod, commit) in enumerate(zip(engines(kubectl), (FIRST, SECOND), strict=True)):
            identity = Identity("id", pod.role, Connector.KV_PUSH, "host", 1, 8, weights=commit, commit=commit)
            server.pages[pod_address(n), IDENTITY_ROUTE] = msgspec.json.encode(identity)
            PretendKubelet(kubectl).report(pod.name, {"podIP": pod_address(n)})
            eventually(lambda: kubectl.get("di", "qwen")["status"].get("model", {}).get("commit") == FIRST)
        eventually(lambda: events(kubectl, "WeightsRestart") and events(kubectl, "MixedWeights"))
        assert [pod.is_terminating for pod in engines(kubectl)] == [False, True]
    kubectl.apply(pretend_resource(**WHOLE_NODES, engine={"env": [{"name": "A", "value": "1"}]}))
    settle(kubectl, eventually)
    for pod in engines(kubectl):
        assert pod.spec.node_selector["topology.kubernetes.io/zone"] == "us-west-2a"
        assert pod.annotation(labels.COMMIT_ANNOTATION) == FIRST


def test_an_eviction_meets_exactly_one_budget_while_the_budgets_change(kubectl, eventually):
    """The other engine is down, so the budget that they share refuses, and so does the last engine's own."""
    kubectl.apply(pretend_resource(prefill={"replicas": 0}))
    settle(kubectl, eventually)
    kubectl.apply(pretend_resource())
    eventually(
        lambda: len(engines(kubectl)) == 2 and not kubectl.get("pdb", "qwen-engines")["status"]["disruptionsAllowed"]
    )
    name, answers, is_done = engines(kubectl)[0].name, [], False
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}

    def evict():
        while not is_done:
            answers.append(
                kubectl.status_of("POST", f"{kinds.POD.path(kubectl.namespace, name)}/eviction?dryRun=All", eviction)
            )

    with ThreadPoolExecutor(2) as pool:
        evicting = [pool.submit(evict) for _ in range(2)]
        try:
            for replicas, budgets in [(2, {"qwen-prefill", "qwen-decode"}), (1, {"qwen-engines"})] * 2:
                kubectl.apply(pretend_resource(decode={"replicas": replicas}))
                eventually(
                    lambda b=budgets: {it["metadata"]["name"] for it in kubectl.items("pdb")} == {"qwen-router", *b}
                )
        finally:
            is_done = True
    assert not any(each.result() for each in evicting)
    assert set(answers) == {429}


def test_hostile_resources_stop_neither_the_operator_nor_its_next_start(kubectl, eventually, operator):
    apply_hostile_resources(kubectl)
    operator.daemon.check_running()
    operator.restart()
    kubectl.apply(
        pretend_resource(
            decode={"parallelism": {"tensor": 16}}, prefill={"replicas": 0}, placement={"zone": "us-west-2a"}
        )
    )
    settle(kubectl, eventually)  # which needs the loop that places pods together
    listed = run(KVPUSH, "status", "-A", env=kubectl.environment())
    rows = {row[1]: row for line in listed.splitlines() if (row := line.split())[0] == kubectl.namespace}
    assert "InvalidSpec" in rows["nested"] and "InvalidSpec" in rows["vast"] and "True" in rows["qwen"]
    assert reason(kubectl, "Degraded", "mistyped") in ("ChildRefused", "CannotReconcile")
    kubectl.apply(pretend_resource(prefill={"replicas": 0}, placement={"zone": "us-west-2a"}))
    eventually(lambda: not kubectl.get("service", "qwen-peers"), PretendKubelet(kubectl))


def test_the_status_says_its_age_once_no_operator_runs(kubectl, eventually, operator):
    def stale():
        return json.loads(
            run(KVPUSH, "status", "qwen", "-n", kubectl.namespace, "-o", "json", env=kubectl.environment())
        )["stale"]

    kubectl.apply(pretend_resource(suspend=True))
    eventually(lambda: reason(kubectl, "Ready"))
    assert stale() is None
    operator.daemon.process.terminate()
    operator.daemon.process.wait()
    try:
        assert stale()["reason"] == "No operator serves this resource"
    finally:
        operator.start()
