import json
import shlex
import subprocess
from contextlib import contextmanager

import pytest

from kvpush_lab.cluster.control_plane import write_kubeconfig
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.stack import KVPUSH
from tests.support.resources import resource

EFA = "vpc.amazonaws.com/efa"
WHOLE_NODE = {"parallelism": {"tensor": 8}}
TWO_OR_MORE = {"autoscaling": {"minReplicas": 2, "maxReplicas": 8}}
OBJECTIVES = {"objectives": {"timeToFirstTokenMilliseconds": 2000, "timePerOutputTokenMilliseconds": 40}}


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


@contextmanager
def plugin(kubectl, name, image="any"):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": image}]}}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": template}
    kubectl.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec})
    try:
        yield
    finally:
        kubectl("delete", "daemonset", name)


def test_a_sound_cluster_lacks_only_a_network_plugin_and_a_ready_operator_pod_and_it_works_as_a_kubectl_plugin(kubectl):
    assert list(doctor(kubectl)) == ["NetworkPolicy", "Operator"]  # these nodes run nothing
    env = kubectl.environment()
    env["PATH"] += f":{KVPUSH.parent}"
    printed = subprocess.run(["kubectl", "kvpush", "doctor"], env=env, capture_output=True, text=True).stdout
    assert "48 in all" in printed and "has no ready pod" in printed


@pytest.mark.parametrize(
    ("spec", "check", "words"),
    [
        ({"hardware": {"profile": "p5"}}, "Nodes", "error: No node has node.kubernetes.io/instance-type=p5.48xlarge"),
        ({"prefill": WHOLE_NODE | {"replicas": 2}, "decode": WHOLE_NODE}, "Room", "error: Only 2 of 3 engines fit"),
        ({"prefill": WHOLE_NODE | TWO_OR_MORE, "decode": WHOLE_NODE, **OBJECTIVES}, "Room", "error: Only 2 of 3"),
        ({"prefill": WHOLE_NODE, "decode": WHOLE_NODE}, "Room", "Set placement.zone to us-west-2a"),
        ({"hardware": {"profile": "p5"}}, "EFAs", "A new GPU node may offer none"),
        ({"decode": {"parallelism": {"data": 24}}}, "Room", "error: Only 1 of 2 engines fit"),
        ({"prefill": {"hardware": {"profile": "p5"}}}, "Nodes", "No node has node.kubernetes.io/instance-type=p5.48"),
        (
            {"decode": {"parallelism": {"data": 16}, "args": ["--all2all-backend=deepep_low_latency"]}},
            "All-to-all",
            "EFA",
        ),
        ({"kvTransfer": {"backend": "UCX"}}, "Backend", "Remove kvTransfer.backend"),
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


def test_a_node_without_efas_is_a_warning_and_the_printed_fix_for_the_plugin_works(admin, kubectl):
    with without_efas(admin, "p5en-b1"):
        assert f"warning: No {EFA} on p5en-b1. Install the chart aws-efa-k8s-device-plugin" in doctor(kubectl)["EFAs"]
        with plugin(kubectl, "aws-efa-k8s-device-plugin-daemonset"):
            advice = doctor(kubectl)["EFAs"]
            assert "does not tolerate the taint nvidia.com/gpu" in advice
            kubectl(*shlex.split(advice.partition("kubectl")[2]))
            assert "probably have no EFA interface" in doctor(kubectl)["EFAs"]


def test_no_efas_anywhere_is_an_error_that_does_not_ask_for_more_nodes(admin, kubectl):
    with without_efas(admin, "p5en-a1"), without_efas(admin, "p5en-a2"), without_efas(admin, "p5en-b1"):
        found = doctor(kubectl)
    assert found["EFAs"].startswith("error") and "Room" not in found


def test_an_nvidia_plugin_that_hands_out_every_efa_is_named_and_the_printed_fix_works(kubectl):
    with plugin(kubectl, "nvidia-device-plugin-daemonset", "nvcr.io/nvidia/k8s-device-plugin:v0.19.1"):
        kubectl(*shlex.split(doctor(kubectl)["MOFED"].partition("kubectl")[2]))
        assert "MOFED" not in doctor(kubectl)
    with plugin(kubectl, "nvidia-device-plugin-daemonset", "nvcr.io/nvidia/k8s-device-plugin:v0.19.3"):
        assert "MOFED" not in doctor(kubectl)


def test_what_the_user_may_not_read_is_a_warning(admin, kubectl, operator, tmp_path):
    kubectl("create", "serviceaccount", "nobody")
    user = {"token": kubectl("create", "token", "nobody").strip()}
    nobody = Kubectl(write_kubeconfig(tmp_path / "config", operator.api_server, operator.ca_file, user))
    found = doctor(nobody)
    assert list(found) == ["Not checked"] and "nodes is forbidden" in found["Not checked"]
