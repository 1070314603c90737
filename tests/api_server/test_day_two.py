"""Edits, drift, upgrades and evictions."""

import json

import pytest

from kvpush_lab.errors import LabError
from tests.support.cluster_state import CHILDREN, ENGINES, engine_uids, events, message, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import pretend_resource

TWO = {"replicas": 2}
PREFILL, DECODE = "kvpush.io/role=prefill", "kvpush.io/role=decode"


def connectors(kubectl):
    return {pod["spec"]["initContainers"][0]["image"] for pod in kubectl.items("pods", ENGINES)}


def evict(kubectl, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{pod['metadata']['name']}/eviction"
    try:
        return bool(kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction)))
    except LabError as error:
        # While one budget replaces another, both cover the pod, and Kubernetes refuses for that reason.
        assert "disruption budget" in str(error) or "more than one PodDisruptionBudget" in str(error)
        return False


def test_an_upgrade_restarts_no_engine_and_a_key_keeps_its_connector_until_restarted(kubectl, eventually, operator):
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    before = engine_uids(kubectl)
    operator.restart("--image=kvpush:next", "--image-pull-secret=registry")
    try:
        eventually(lambda: "kvpush:next" in json.dumps(kubectl.get("deployment", "qwen-router")))
        settle(kubectl, eventually)
        assert engine_uids(kubectl) == before

        prefill = engine_uids(kubectl, PREFILL)
        kubectl.apply(pretend_resource(decode={"args": ["--max-num-seqs=8"]}))
        settle(kubectl, eventually)
        assert engine_uids(kubectl) & before == prefill
        assert connectors(kubectl) == {"kvpush:test"}

        kubectl.apply(pretend_resource(engine={"restartToken": "today"}))
        settle(kubectl, eventually)
        assert connectors(kubectl) == {"kvpush:next"}
        assert all(pod["spec"]["imagePullSecrets"] == [{"name": "registry"}] for pod in kubectl.items("pods", ENGINES))
    finally:
        operator.restart()


def test_a_broken_revision_stops_with_the_old_one_serving_and_a_third_edit_mends_it(kubectl, eventually):
    kubectl.apply(pretend_resource(prefill=TWO, decode=TWO))
    settle(kubectl, eventually)
    kubelet = PretendKubelet(kubectl, starts=lambda pod: "broken" not in json.dumps(pod))
    kubectl.apply(pretend_resource(prefill=TWO, decode=TWO, engine={"image": "vllm:broken"}))

    def images():
        return sorted(pod["spec"]["containers"][0]["image"] for pod in kubectl.items("pods", ENGINES))

    eventually(lambda: images() == ["vllm:broken"] * 2 + ["vllm:test"] * 2, kubelet)
    assert (reason(kubectl, "Ready"), reason(kubectl, "Progressing")) == ("Serving", "RollingOut")
    kubectl.apply(pretend_resource(prefill=TWO, decode=TWO, engine={"image": "vllm:mended"}))
    eventually(lambda: images() == ["vllm:mended"] * 4 and len(kubectl.items("statefulsets")) == 2, kubelet)
    assert len(events(kubectl, "RollingOut")) == 1


def test_a_broken_revision_gives_its_gpus_to_old_engines_that_a_drain_has_evicted(admin, kubectl, eventually):
    halves = TWO | {"resources": {"limits": {"nvidia.com/gpu": 4}}}  # four of these fill the zone's two nodes
    spec = {"prefill": halves, "decode": halves, "placement": {"zone": "us-west-2a"}}
    kubectl.apply(pretend_resource(**spec))
    settle(kubectl, eventually)
    stays = {"skipChecks": ["Answers", "Handoff", "Crashes"]}  # or it would be taken back
    kubectl.apply(
        pretend_resource(**spec, engine={"image": "vllm:broken"}, recovery={"stuckPodSeconds": 2}, rollout=stays)
    )
    kubelet = PretendKubelet(kubectl, cannot_pull="vllm:broken")

    def nodes_of(image):
        pods = (pod for pod in kubectl.items("pods", ENGINES) if pod["spec"]["containers"][0]["image"] == image)
        return [pod["spec"].get("nodeName") for pod in pods]

    eventually(lambda: len(nodes_of("vllm:test")) == len(list(filter(None, nodes_of("vllm:broken")))) == 2, kubelet)
    node = nodes_of("vllm:test")[0]

    def is_drained():
        left = [pod for pod in kubectl.items("pods", ENGINES) if pod["spec"].get("nodeName") == node]
        for pod in left:
            evict(kubectl, pod)
        return not left

    admin("cordon", node)
    try:
        eventually(is_drained, kubelet)
        eventually(lambda: len(list(filter(None, nodes_of("vllm:test")))) == 2, kubelet)
        assert events(kubectl, "GaveWay")
        eventually(lambda: nodes_of("vllm:broken") == [None, None], kubelet)  # the hold has ended
        assert "kvpush.io/failing-since" in json.dumps(kubectl.items("statefulsets"))
    finally:
        admin("uncordon", node)


def test_no_engine_is_stopped_for_a_revision_that_fits_no_node(kubectl, eventually):
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    before = engine_uids(kubectl)
    for spec, why, words in [
        ({"engine": {"podTemplate": {"spec": {"nodeSelector": {"pool": "oops"}}}}}, "NoMatchingNode", "pool=oops"),
        ({"decode": {"resources": {"limits": {"nvidia.com/gpu": 9}}}}, "InsufficientGPUs", "Add a node"),
        ({"model": {"uri": "pvc://absent/qwen"}}, "MissingClaim", "absent"),
    ]:
        kubectl.apply(pretend_resource(**spec))
        eventually(lambda why=why: reason(kubectl, "Degraded") == why, PretendKubelet(kubectl))
        assert all(each in message(kubectl, "Degraded") for each in (words, "revert the last edit"))
        assert before <= engine_uids(kubectl)
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    assert engine_uids(kubectl) == before


def test_an_edit_takes_unready_engines_first_whatever_their_ordinals(kubectl, eventually):
    kubectl.apply(pretend_resource(decode={"replicas": 3}))
    settle(kubectl, eventually)
    *unready, ready = kubectl.items("pods", DECODE)
    for pod in unready:
        PretendKubelet(kubectl).report(pod["metadata"]["name"], {"conditions": [{"type": "Ready", "status": "False"}]})
    eventually(lambda: kubectl.get("di", "qwen")["status"]["decode"]["ready"] == 1)
    kubectl.apply(pretend_resource(decode={"replicas": 3, "args": ["--seed=1"]}))
    nothing_starts = PretendKubelet(kubectl, starts=lambda pod: False)
    eventually(lambda: any("--seed=1" in json.dumps(pod) for pod in kubectl.items("pods", DECODE)), nothing_starts)
    assert ready["metadata"]["uid"] in engine_uids(kubectl)
    settle(kubectl, eventually)


def test_suspend_frees_every_gpu_and_resumes_to_the_same_revision(kubectl, eventually):
    def names():
        return {pod["metadata"]["name"] for pod in kubectl.items("pods", ENGINES)}

    kubectl.apply(pretend_resource(decode=TWO))
    settle(kubectl, eventually)
    before = names()
    kubectl.apply(pretend_resource(decode=TWO, suspend=True))
    settle(kubectl, eventually)
    assert (names(), reason(kubectl, "Ready")) == (set(), "Suspended")
    kubectl.apply(pretend_resource(decode=TWO))
    settle(kubectl, eventually)
    assert names() == before


def test_drift_is_repaired_and_fields_that_others_own_are_left(kubectl, eventually):
    kubectl.apply(pretend_resource(router={"service": {"labels": {"team": "a"}}}))
    settle(kubectl, eventually)
    kubectl.patch("service", "qwen", {"metadata": {"annotations": {"theirs": "kept"}, "labels": {"team": "b"}}})
    kubectl("label", "service", "qwen-decode", "kvpush.io/instance-")
    kubectl("scale", "statefulsets", "--all", "--replicas=3")
    kubectl("delete", "networkpolicy/qwen-engines", "rolebinding/qwen-router")
    eventually(lambda: len(kubectl.items("networkpolicies,rolebindings,services", "kvpush.io/instance")) == 5)
    eventually(lambda: [each["spec"]["replicas"] for each in kubectl.items("statefulsets")] == [1, 1])
    eventually(lambda: events(kubectl, "ReplicasReset"))
    eventually(lambda: kubectl.get("service", "qwen")["metadata"]["labels"]["team"] == "a")

    kubectl.apply(pretend_resource(networkPolicy={"enabled": False}))
    eventually(lambda: not kubectl.items("networkpolicies"))
    service = kubectl.get("service", "qwen")["metadata"]
    assert ("team" in service["labels"], service["annotations"]) == (False, {"theirs": "kept"})


@pytest.mark.parametrize("size", [1, 3])
def test_a_budget_lets_one_engine_go_and_is_lifted_late_and_never_to_nothing(admin, kubectl, eventually, size):
    kubectl.apply(pretend_resource(decode={"replicas": size}))
    settle(kubectl, eventually)
    first, *others, last = kubectl.items("pods", DECODE if size > 1 else ENGINES)
    eventually(lambda: all(budget["status"]["disruptionsAllowed"] for budget in kubectl.items("pdb")))
    admin("cordon", "--selector=node.kubernetes.io/instance-type=p5en.48xlarge")
    try:
        assert evict(kubectl, first)
        eventually(
            lambda: reason(kubectl, "Degraded") not in ("AsExpected", "RoleUnavailable"), PretendKubelet(kubectl)
        )
        assert not any(evict(kubectl, pod) for pod in (*others, last))
        kubectl.patch("di", "qwen", {"spec": {"recovery": {"stuckPodSeconds": 3}}})
        eventually(lambda: reason(kubectl, "Stalled"))
        for pod in others:
            eventually(lambda pod=pod: evict(kubectl, pod), PretendKubelet(kubectl))
        assert not evict(kubectl, last)
    finally:
        admin("uncordon", "--selector=node.kubernetes.io/instance-type=p5en.48xlarge")
    settle(kubectl, eventually)
    eventually(
        lambda: {budget["spec"].get("maxUnavailable") for budget in kubectl.items("pdb")} == {1},
        PretendKubelet(kubectl),
    )


@pytest.mark.parametrize("how", ["--server-side=false", "--server-side=true"])
def test_applying_again_changes_nothing_and_tracking_never_reaches_a_child(kubectl, eventually, operator, how):
    manifest = pretend_resource(decode={"podTemplate": {"spec": {"priorityClassName": ""}}})
    manifest["metadata"] |= {
        "labels": {"app.kubernetes.io/instance": "argo-app"},
        "annotations": {"argocd.argoproj.io/tracking-id": "argo-app:kvpush.io/DisaggregatedInference:ns/qwen"},
    }
    kubectl("apply", how, "-f", "-", stdin=json.dumps(manifest))
    settle(kubectl, eventually)
    before = engine_uids(kubectl)
    eventually(lambda: {"pairing", "measured"} <= kubectl.get("di", "qwen")["status"].keys())  # diff reads it twice
    assert kubectl("diff", how, "-f", "-", stdin=json.dumps(manifest)) == ""
    kubectl("apply", how, "-f", "-", stdin=json.dumps(manifest))
    assert (kubectl.get("di", "qwen")["metadata"]["generation"], engine_uids(kubectl)) == (1, before)
    assert "argo" not in json.dumps(kubectl.items(f"{CHILDREN},pods"))
