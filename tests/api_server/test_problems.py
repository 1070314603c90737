"""What the status says when the real scheduler, admission or controllers stand in a pod's way."""

import pytest

from tests.support.cluster_state import engine_uids, events, message, reason, settle
from tests.support.resources import pretend_resource

WHOLE_NODE = {"parallelism": {"tensor": 8}}


def pod_spec(**fields):
    return {"podTemplate": {"spec": fields}}


@pytest.mark.parametrize(
    ("spec", "why", "words"),
    [
        (
            {"decode": WHOLE_NODE | {"replicas": 2}, "prefill": {"replicas": 0}, "placement": {"zone": "us-west-2b"}},
            "InsufficientGPUs",
            "Add a node",
        ),
        ({"decode": {"resources": {"limits": {"vpc.amazonaws.com/efa": 32}}}}, "InsufficientEFAs", "device plugin"),
        ({"decode": WHOLE_NODE | {"replicas": 2}, "prefill": WHOLE_NODE}, "NoRoomInZone", "placement.zone"),
        ({"hardware": {"profile": "p5"}}, "NoMatchingNode", "hardware.profile"),
        ({"model": {"uri": "pvc://weights/qwen"}}, "MissingClaim", '"weights" not found'),
        ({"engine": pod_spec(schedulingGates=[{"name": "example.com/queue"}])}, "SchedulingGated", "quota queue"),
        ({"engine": {"serviceAccountName": "absent"}}, "PodRefused", '"absent" not found'),
        ({"engine": pod_spec(nodeSelectr={})}, "ChildRefused", "nodeSelectr"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalpha() else "",
)
def test_each_obstacle_gives_a_reason_a_next_step_and_one_event(kubectl, eventually, spec, why, words):
    kubectl.apply(pretend_resource(**spec))
    eventually(lambda: reason(kubectl, "Degraded") == why and events(kubectl, why))
    assert words in message(kubectl, "Degraded")
    assert [event["type"] for event in events(kubectl, why)] == ["Warning"]


def test_a_quota_on_gpus_is_named(kubectl, eventually):
    kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
    eventually(lambda: kubectl.get("quota", "gpus")["status"].get("used"))
    kubectl.apply(pretend_resource())
    eventually(lambda: reason(kubectl, "Degraded") == "QuotaExceeded")
    assert "exceeded quota: gpus" in message(kubectl, "Degraded")
    kubectl("delete", "quota", "gpus")
    settle(kubectl, eventually)
    assert reason(kubectl, "Degraded") == "AsExpected"


def test_pod_security_admits_routers_as_restricted_and_its_refusal_of_engines_is_named(kubectl, eventually):
    kubectl("label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted")
    kubectl.apply(pretend_resource())
    eventually(lambda: reason(kubectl, "Degraded") == "PodRefused")
    assert "IPC_LOCK" in message(kubectl, "Degraded")
    eventually(lambda: len(kubectl.items("pods", "kvpush.io/role=router")) == 2)


def test_a_name_that_is_taken_is_never_adopted_and_holds_up_no_other_resource(kubectl, eventually):
    kubectl("create", "service", "clusterip", "qwen", "--tcp=80")
    theirs = kubectl.get("service", "qwen")
    kubectl.apply(
        pretend_resource(), pretend_resource("a-name-so-long-that-its-children-need-a-shorter-one-0123456789")
    )
    eventually(lambda: reason(kubectl, "Degraded") == "NameTaken" and len(kubectl.items("deployments")) == 1)
    assert kubectl.get("service", "qwen") == theirs
    eventually(lambda: len(kubectl.items("pods")) == 6)
    kubectl("delete", "service", "qwen")
    eventually(lambda: reason(kubectl, "Degraded") == "AsExpected")


def test_an_edit_that_the_api_server_refuses_in_a_child_leaves_the_engines_alone(kubectl, eventually):
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    before = engine_uids(kubectl)
    kubectl.apply(pretend_resource(engine=pod_spec(tolerations="all")))
    eventually(lambda: reason(kubectl, "Degraded") == "ChildRefused")
    assert (reason(kubectl, "Ready"), engine_uids(kubectl)) == ("Serving", before)
    assert [each["spec"]["replicas"] for each in kubectl.items("statefulsets")] == [1, 1]
