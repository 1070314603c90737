from kvpush_connector.contract import ContainerEnded
from kvpush_operator.views.pods import Pod


def pod(*containers):
    return Pod.parse({"metadata": {"uid": "pod"}, "status": {"containerStatuses": list(containers)}})


def test_only_an_end_that_a_kubelet_saw_counts():
    ended = {"terminated": {"finishedAt": "1970-01-01T00:01:40Z"}}
    lost = {"terminated": {"reason": "ContainerStatusUnknown", "finishedAt": None}}
    restarted = {"name": "vllm", "state": {"running": {}}, "lastState": ended}
    assert pod(restarted).engine_exits() == [ContainerEnded("pod", 100)]
    assert pod({"name": "vllm", "state": lost}, {"name": "sidecar", "state": ended}).engine_exits() == []
