"""What a kubelet may report. tests/cluster has the real one's words, for the faults that the lab can cause."""

import pytest

from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import find_problems
from kvpush_operator.views.base import Metadata
from kvpush_operator.views.events import Event
from kvpush_operator.views.pods import Pod

WRONG_PATH = "OSError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/kvpush/model/qwen/v2'. Use"


def problems(warning=None, **container):
    metadata = {"name": "p-0", "namespace": "ns", "uid": "u", "labels": {"kvpush.io/role": "prefill"}}
    pod = {"metadata": metadata, "status": {"containerStatuses": [{"name": "vllm", "image": "i", **container}]}}
    warnings = {"u": Event(Metadata(), message=warning)} if warning else {}
    return find_problems(Observed([], [Pod.parse(pod)], warnings=warnings))


def ended(restarts=3, **terminated):
    return {"restartCount": restarts, "state": {"running": {}}, "lastState": {"terminated": terminated}}


@pytest.mark.parametrize(
    ("container", "reason", "words"),
    [
        (ended(1, reason="OOMKilled"), "OutOfMemory", "resources.limits.memory"),
        (ended(1, message="torch.OutOfMemoryError: CUDA out of memory."), "OutOfMemory", "parallelism.tensor"),
        (ended(1, message="ValueError: Free memory on device (1/140 GiB) is less"), "OutOfMemory", "Free memory"),
        (ended(message="(pid=1) KeyError: 1\n(pid=1) OSError: \x1b no\nbye"), "CrashLoop", "Last error: OSError: no. "),
        (ended(exitCode=139), "CrashLoop", "status 139. Last error: none was logged."),
        (ended(1, message="x\nkvpush: UnsupportedVLLM: it has 0.9"), "UnsupportedVLLM", "it has 0.9."),
        (ended(1, message=WRONG_PATH), "ModelNotFound", "no model at /qwen/v2 on its claim"),
        ({"state": {"waiting": {}}, "warning": 'secret "tls" not found'}, "MissingSecret", '"tls"'),
    ],
)
def test_a_fault_is_named(container, reason, words):
    (problem,) = problems(**container)
    assert (problem.reason, problem.role) == (reason, "prefill")
    assert words in problem.message


@pytest.mark.parametrize(
    "container",
    [
        ended(1, exitCode=1),
        ended(ready=True, reason="OOMKilled") | {"ready": True},
        {"state": {"running": {}}, "warning": 'secret "tls" not found'},
        {"state": {"waiting": {}}, "warning": "failed to sync configmap cache: timed out waiting for the condition"},
    ],
    ids=["one crash", "recovered", "since mounted", "a slow mount"],
)
def test_what_heals_itself_is_no_problem(container):
    assert not problems(**container)
