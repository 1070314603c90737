import json
import subprocess
from contextlib import contextmanager

import pytest

from kvpush_lab.cluster.control_plane import write_kubeconfig
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.stack import KVPUSH
from tests.support.resources import resource

EFA = "vpc.amazonaws.com/efa"
WHOLE_NODE = {"parallelism": {"tensor": 8}}


def doctor(kubectl, manifest=None):
    """What is not ok, by check."""
    command = [KVPUSH, "doctor", "-n", kubectl.namespace, "-o", "json", *(["-f", "-"] if manifest else [])]
    done = subprocess.run(
        command, env=kubectl.environment(), input=json.dumps(manifest), capture_output=True, text=True
    )
    findings = [finding for finding in json.loads(done.stdout) if finding["level"] != "ok"]
    assert done.returncode == any(finding["level"] == "error" for finding in findings)
    assert all(finding["fix"] for finding in findings)
    found = {}
    for finding in findings:
        found[finding["check"]] = found.get(finding["check"], "") + "{level}: {message} {fix} ".format(**finding)
    return found


@contextmanager
def without_efas(admin, node):
    def set_efas(count):
        admin.patch("node", node, {"status": {"allocatable": {EFA: count}}}, "--subresource=status")

    set_efas("0")
    try:
        yield
    finally:
        set_efas("16")


def test_a_sound_cluster_lacks_only_a_ready_operator_pod_and_it_works_as_a_kubectl_plugin(kubectl):
    assert list(doctor(kubectl)) == ["Operator"]  # these nodes run nothing
    env = kubectl.environment()
    env["PATH"] += f":{KVPUSH.parent}"
    printed = subprocess.run(["kubectl", "kvpush", "doctor"], env=env, capture_output=True, text=True).stdout
    assert "48 in all" in printed and "has no ready pod" in printed


@pytest.mark.parametrize(
    ("spec", "check", "words"),
    [
        ({"hardware": {"profile": "p5"}}, "Nodes", "error: No node has node.kubernetes.io/instance-type=p5.48xlarge"),
        ({"prefill": WHOLE_NODE | {"replicas": 2}, "decode": WHOLE_NODE}, "Room", "error: Only 2 of 3 engines fit"),
        ({"prefill": WHOLE_NODE, "decode": WHOLE_NODE}, "Room", "Set placement.zone to us-west-2a"),
        ({"engine": {"image": "vllm/vllm-openai:latest"}}, "Image", "no EFA libraries"),
    ],
)
def test_what_a_resource_needs_is_checked(kubectl, spec, check, words):
    assert words in doctor(kubectl, resource(**spec))[check]


def test_missing_secrets_keys_claims_and_pod_security_are_named_but_never_a_secrets_value(kubectl):
    kubectl("create", "secret", "generic", "hub", "--from-literal=other=sesame")
    kubectl("label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=baseline")
    model = {"uri": "pvc://weights", "tokenSecretRef": {"name": "hub", "key": "token"}}
    found = doctor(kubectl, resource(model=model, router={"apiKeySecretRef": {"name": "api", "key": "key"}}))
    assert "hub has no key token" in found["Secret"] and "api does not exist" in found["Secret"]
    assert "weights does not exist" in found["PersistentVolumeClaim"]
    assert "enforce=privileged" in found["Pod Security"]
    assert "sesame" not in str(found)


def test_an_efa_plugin_that_is_missing_or_cannot_tolerate_the_gpu_taint_is_named(admin, kubectl):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    with without_efas(admin, "p5en-b1"):
        assert "p5en-b1. Install the chart aws-efa-k8s-device-plugin" in doctor(kubectl)["EFAs"]
        name = {"name": "aws-efa-k8s-device-plugin"}
        kubectl.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": name, "spec": spec})
        assert "does not tolerate the taint nvidia.com/gpu" in doctor(kubectl)["EFAs"]
        kubectl("delete", "daemonsets", "--all")


def test_what_the_user_may_not_read_is_a_warning(admin, kubectl, operator, tmp_path):
    kubectl("create", "serviceaccount", "nobody")
    user = {"token": kubectl("create", "token", "nobody").strip()}
    nobody = Kubectl(write_kubeconfig(tmp_path / "config", operator.api_server, operator.ca_file, user))
    found = doctor(nobody)
    assert list(found) == ["Not checked"] and "nodes is forbidden" in found["Not checked"]
