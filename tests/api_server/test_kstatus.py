"""How kstatus, which Flux and Helm 4 wait with, reads a resource. Helm is the real one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from kvpush_lab import paths
from kvpush_lab.errors import LabError
from tests.support.cluster_state import PATIENCE_SECONDS, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import pretend_resource

FLUX = yaml.safe_load((paths.CHECKOUT / "examples" / "flux" / "models.yaml").read_text())["spec"]["healthCheckExprs"][0]


def helm_wait(kubectl, chart, manifest, seconds):
    (chart / "templates").mkdir(exist_ok=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: model, version: 1.0.0}")
    (chart / "templates" / "model.yaml").write_text(yaml.safe_dump(manifest))
    kubectl.helm("upgrade", "--install", "model", chart, "--wait", f"--timeout={seconds}s")


def test_helm_waits_for_a_start_and_for_a_whole_rollout(kubectl, eventually, tmp_path):
    for manifest in (
        pretend_resource(),
        pretend_resource(engine={"image": "vllm:next"}),
    ):  # the second is Ready throughout
        with pytest.raises(LabError, match="InProgress"):
            helm_wait(kubectl, tmp_path, manifest, 2)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(helm_wait, kubectl, tmp_path, manifest, PATIENCE_SECONDS)
            eventually(waiting.done, PretendKubelet(kubectl))
        assert (waiting.exception(), reason(kubectl, "Progressing")) == (None, "UpToDate")
    with pytest.raises(LabError, match="Failed"):
        helm_wait(kubectl, tmp_path, pretend_resource(engine={"podTemplate": {"spec": {"nodeSelectr": {}}}}), 2)


def test_a_resource_that_no_operator_has_seen_is_not_taken_for_current(kubectl):
    created = kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(pretend_resource()))
    assert json.loads(created)["status"] == {"observedGeneration": -1}


def test_the_flux_example_calls_a_suspended_model_current(kubectl, eventually):
    """The API server evaluates the expressions, as a policy that warns of the first one that holds."""
    order = ("inProgress", "failed", "current")
    chain = " : ".join(f"({FLUX[name]}) ? '{name}'" for name in order) + " : 'inProgress'"
    chain = chain.replace("status.", "oldObject.status.").replace("metadata.", "oldObject.metadata.")
    rule = {"apiGroups": ["kvpush.io"], "apiVersions": ["*"], "operations": ["DELETE"], "resources": ["*"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "messageExpression": f"'flux says ' + ({chain})"}],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "flux"}}

    def verdict():
        try:
            kubectl("delete", "di", "qwen", "--dry-run=server", "--warnings-as-errors")
        except LabError as error:
            return str(error).partition("flux says ")[2].split()[0]

    kubectl.apply(
        head | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        head
        | {"kind": "ValidatingAdmissionPolicyBinding", "spec": {"policyName": "flux", "validationActions": ["Warn"]}},
        pretend_resource(),
    )
    try:
        eventually(lambda: verdict() == "inProgress")
        kubectl.apply(pretend_resource(suspend=True))
        settle(kubectl, eventually)
        assert verdict() == "current"
        kubectl.apply(pretend_resource(engine={"podTemplate": {"spec": {"nodeSelectr": {}}}}))
        eventually(lambda: verdict() == "failed")
    finally:
        kubectl("delete", "validatingadmissionpolicybinding/flux", "validatingadmissionpolicy/flux")
