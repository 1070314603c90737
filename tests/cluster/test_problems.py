"""What the status says when the real kubelet, launcher or vLLM cannot start an engine, or pair two."""

import pytest

from kvpush_lab import client, deploy
from kvpush_lab.cluster import images
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from tests.support.cluster_state import events, message, reason
from tests.support.logprobs import ask, tiny_prompt

SECRET_VOLUME = {
    "volumes": [{"name": "tls", "secret": {"secretName": "absent"}}],
    "containers": [{"name": "vllm", "volumeMounts": [{"name": "tls", "mountPath": "/tls"}]}],
}
CASES = {
    "image": ({"engine": {"image": "localhost/absent:1"}}, "ImagePullFailed", "localhost/absent:1"),
    "token": ({"model": {"tokenSecretRef": {"name": "absent", "key": "k"}}}, "MissingSecret", '"absent" not found'),
    "volume": ({"engine": {"podTemplate": {"spec": SECRET_VOLUME}}}, "MissingSecret", '"absent" not found'),
    "version": (
        {"engine": {"image": f"{images.KVPUSH_REPOSITORY}:{images.KVPUSH_TAG}"}},
        "UnsupportedVLLM",
        "NixlPush",
    ),
    "fabric": ({"engine": {"env": []}, "kvTransfer": {"backend": "LIBFABRIC"}}, "FabricUnavailable", "LIBFABRIC"),
    "memory": ({"decode": {"resources": {"limits": {"memory": "96Mi"}}}}, "OutOfMemory", "resources.limits.memory"),
    "path": ({"model": {"uri": "pvc://models/no/such"}}, "ModelNotFound", "/no/such"),
    "crash": ({"decode": {"args": ["--scheduler-cls=absent.Scheduler"]}}, "CrashLoop", "No module named 'absent'"),
}


SLOW = ["crash"]  # which waits for the kubelet's back-off


@pytest.fixture(scope="module")
def kubectl(cluster, request):
    chosen = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    nothing_else = {"prefill": {"replicas": 0}, "router": {"replicas": 0}}
    for name in CASES.keys() & chosen:
        cluster.kubectl.apply(deploy.lab_resource(name, Model.PACED, **nothing_else, **CASES[name][0]))
    yield cluster.kubectl
    cluster.kubectl("delete", "di", *CASES, "--ignore-not-found")


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.qualify] * (it in SLOW)) for it in CASES])
def test_the_cause_reaches_the_status_and_one_event(kubectl, name):
    _, why, words = CASES[name]
    wait_until(lambda: reason(kubectl, "Degraded", name) == why and events(kubectl, why, name), why, 200, interval=1)
    assert words in message(kubectl, "Degraded", name)
    assert len(events(kubectl, why, name)) == 1
    kubectl("delete", "di", name)


@pytest.mark.qualify
def test_engines_that_cannot_pair_are_never_ready_and_are_sent_no_handoff(kubectl):
    """The model has one KV head, which the spec does not show."""
    spec = {"decode": {"parallelism": {"tensor": 2}}, "router": {"minRemotePrefillTokens": 0}}
    kubectl.apply(deploy.lab_resource("uneven", Model.ONE_KV_HEAD, **spec))
    try:
        seen = set()

        def is_refused():
            ready = deploy.current_conditions(kubectl, "uneven").get("Ready", {})
            seen.add(ready.get("status"))
            return ready.get("reason") == "IncompatibleEngines"

        wait_until(is_refused, "the refusal", 400, interval=0.5)
        assert "True" not in seen
        assert "lower decode's to 1" in message(kubectl, "Degraded", "uneven")
        both = {"prefill": 1, "decode": 1}
        for router in deploy.pod_urls(kubectl, "uneven", "router").values():
            wait_until(lambda url=router: client.try_json(f"{url}/health") == both, "a router to know both engines")
            assert ask(router, tiny_prompt(100)).served == "fallback; reason=no_pair"
    finally:
        kubectl("delete", "di", "uneven")
