"""Which pods of a broken revision are deleted, so that an old engine can come back."""

import pytest

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import read_inference
from kvpush_operator.planning.giving_way import pods_that_give_way
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import find_problems
from kvpush_operator.revisions import revision
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet
from tests.support.resources import resource

FAILING = {"containerStatuses": [{"name": "vllm", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]}


def unscheduled(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]}


NO_ROOM = unscheduled("0/2 nodes are available: 1 Insufficient nvidia.com/gpu, 1 node(s) were unschedulable.")


LOADING_AGAIN = {
    "containerStatuses": [
        {"name": "vllm", "state": {"running": {}}, "lastState": {"terminated": {"reason": "OOMKilled"}}}
    ]
}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
SPEC = read_inference(resource()).spec


def at(time):
    return f"2026-01-01T{time}:00Z"


def observe(waiting=NO_ROOM, failing=FAILING, made_at="10:00", marks=(), waiting_revision="old", peer=READY):
    """A prefill pod has waited since 10:05. Its peer is of the same revision, and the decode pod of a broken one."""
    served = {labels.HAS_SERVED_ANNOTATION: "true"}
    sets, pods = [], []
    for role, hashed, annotations, own_pods in (
        ("prefill", waiting_revision, served, [(peer, "09:00"), (waiting, "10:05")]),
        ("decode", revision(SPEC, Role.DECODE), dict(marks), [(failing, made_at)]),
    ):
        own = {"labels": {labels.ROLE: role, labels.REVISION: hashed}}
        sets.append({"metadata": own | {"name": role, "annotations": annotations}, "spec": {"replicas": len(own_pods)}})
        for n, (status, time) in enumerate(own_pods):
            metadata = own | dict.fromkeys(("name", "uid"), f"{role}-{n}") | {"creationTimestamp": at(time)}
            node = None if "Unschedulable" in str(status) else "node"
            pods.append({"metadata": metadata, "spec": {"nodeName": node}, "status": status})
    return Observed(list(map(StatefulSet.parse, sets)), list(map(Pod.parse, pods)))


def giving_way(now="10:07", **case):
    observed = observe(**case)
    return [pod.name for pod in pods_that_give_way(SPEC, observed, find_problems(observed), at(now))]


def test_a_failing_pod_gives_way_at_once():
    assert giving_way() == ["decode-0"]


def test_its_successor_counts_as_stuck_for_budgets_but_gives_way_only_after_a_grace_period_of_its_own():
    successor = {"made_at": "10:06", "marks": {labels.FAILING_SINCE_ANNOTATION: at("09:30")}}
    assert find_problems(observe(**successor))[0].since == at("09:30")
    assert giving_way("10:15", **successor) == []
    assert giving_way("10:16", **successor) == ["decode-0"]


def test_an_engine_of_the_current_revision_has_a_claim_only_in_an_outage():
    current = revision(SPEC, Role.PREFILL)
    assert giving_way(waiting_revision=current) == []
    assert giving_way(waiting_revision=current, peer=NO_ROOM) == ["decode-0"]


SPARED = {
    "it is loading": {"failing": {}},
    "it is loading again after a crash": {"failing": LOADING_AGAIN},
    "it holds no GPU": {"failing": NO_ROOM},
    "its revision has served": {"marks": {labels.HAS_SERVED_ANNOTATION: "true"}},
    "nothing waits": {"waiting": {}},
    "its GPUs would not help": {"waiting": unscheduled("2 node(s) didn't match Pod's node affinity/selector.")},
}


@pytest.mark.parametrize("why", SPARED)
def test_no_other_pod_is_deleted(why):
    assert giving_way("12:00", **SPARED[why]) == []
