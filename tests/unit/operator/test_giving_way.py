"""Which pods of a broken revision are deleted, so that an old engine can come back."""

import pytest

from kvpush_common import labels
from kvpush_operator.planning.giving_way import pods_that_give_way
from kvpush_operator.planning.observed import Observed
from kvpush_operator.planning.problems import find_problems
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet

FAILING = {"containerStatuses": [{"name": "vllm", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]}


def unscheduled(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]}


NO_ROOM = unscheduled("0/2 nodes are available: 1 Insufficient nvidia.com/gpu, 1 node(s) were unschedulable.")


def giving_way(old_status=NO_ROOM, new_status=FAILING, new_made_at="10:00", is_stuck=False, new_has_served=False):
    """The old engine's pod was made at 10:05."""
    sets, pods = [], []
    for name, status, made_at in (("old", old_status, "10:05"), ("new", new_status, new_made_at)):
        own = {"labels": {labels.ROLE: "decode", labels.REVISION: name}}
        marks = {labels.HAS_SERVED_ANNOTATION: "true"} if name == "old" or new_has_served else {}
        sets.append({"metadata": own | {"name": name, "annotations": marks}, "spec": {"replicas": 1}})
        metadata = own | {"name": f"{name}-0", "uid": name, "creationTimestamp": f"2026-01-01T{made_at}:00Z"}
        node = None if "conditions" in status else "node"
        pods.append({"metadata": metadata, "spec": {"nodeName": node}, "status": status})
    observed = Observed(list(map(StatefulSet.parse, sets)), list(map(Pod.parse, pods)))
    problems = find_problems(observed)
    return [pod.name for pod in pods_that_give_way(observed, problems, problems if is_stuck else [])]


def test_a_failing_pod_gives_way_at_once():
    assert giving_way() == ["new-0"]


def test_its_successor_gives_way_only_when_it_is_stuck():
    assert giving_way(new_made_at="10:06") == []
    assert giving_way(new_made_at="10:06", is_stuck=True) == ["new-0"]


@pytest.mark.parametrize(
    "case",
    [
        {"new_status": {}},
        {"new_status": NO_ROOM},
        {"new_has_served": True},
        {"old_status": {}},
        {"old_status": unscheduled("0/2 nodes are available: 2 node(s) didn't match Pod's node affinity/selector.")},
    ],
    ids=["it is loading", "it holds no GPU", "its revision has served", "nothing waits", "its GPUs would not help"],
)
def test_no_other_pod_is_deleted(case):
    assert giving_way(**case, is_stuck=True) == []
