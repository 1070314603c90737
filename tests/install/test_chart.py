import shutil
from functools import partial

import pytest
import yaml

from kvpush_lab import paths
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.conda import BIN, fetch_helm_3
from kvpush_lab.generate import files_from_the_chart
from kvpush_lab.operator_process import OperatorProcess
from kvpush_lab.processes import run, wait_until
from tests.support.resources import named, pretend_resource

RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"
EVERYTHING = {
    "image": {"repository": "registry.example/kvpush", "digest": f"sha256:{'0' * 64}"},
    "imagePullSecrets": [{"name": "registry"}],
    "watchNamespaces": ["default", "123"],
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
    "podLabels": {"team": "true"},
    "podAnnotations": {"note": "a: b"},
    "monitoring": {
        name: {"enabled": True, "labels": {"release": "1"}} for name in ("podMonitors", "alerts", "dashboard")
    },
}


def home(admin, name):
    admin("create", "namespace", name)
    admin("label", "namespace", name, RESTRICTED)
    return admin.within(name)


def operator_container(kubectl):
    return kubectl.get("deployment", "kvpush-operator")["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("major", [3, 4])
def test_install_upgrade_rollback_and_uninstall(admin, tmp_path, major):
    kubectl = home(admin, f"helm-{major}")
    program = fetch_helm_3() if major == 3 else BIN / "helm"
    helm = partial(run, program, f"--namespace={kubectl.namespace}", env=kubectl.environment())
    assert helm("version", "--short").startswith(f"v{major}.")
    assert "kvpush doctor" in helm("install", "kvpush", paths.CHART)
    wait_until(lambda: len(kubectl.items("pods")) == 2, "the restricted level to admit the operator")
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    kubectl.apply(pretend_resource())

    newer = shutil.copytree(paths.CHART, tmp_path / "chart")
    crd = newer / "files" / "crd.yaml"
    crd.write_text(crd.read_text().replace("What to serve", "What to serve next"))
    helm("upgrade", "kvpush", newer, "--set=image.tag=next")
    assert "What to serve next" in kubectl("get", "crd", "-o", "json")
    assert operator_container(kubectl)["image"] == "localhost/kvpush:next"

    helm("rollback", "kvpush", 1)
    assert "What to serve next" not in kubectl("get", "crd", "-o", "json")
    assert operator_container(kubectl)["image"] == "localhost/kvpush:0.1.0"

    helm("uninstall", "kvpush")
    assert not admin.items("deployments,clusterroles,clusterrolebindings", "app.kubernetes.io/name=kvpush")
    assert kubectl.get("di", "qwen")
    helm("install", "kvpush", paths.CHART)  # and takes the CRD back
    helm("uninstall", "kvpush")


def test_with_a_list_of_namespaces_the_operator_works_there_and_has_no_rights_elsewhere(admin):
    kubectl, served, other = (home(admin, name) for name in ("listed", "served", "other"))
    kubectl.helm("install", "kvpush", paths.CHART, "--set=watchNamespaces={served,default}")
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    flags = [flag for flag in operator_container(kubectl)["args"] if flag.startswith(("--namespace", "--lease"))]
    operator = OperatorProcess(admin, home="listed").start(*flags)
    try:
        for namespace in (other, served):
            namespace.apply(pretend_resource())
        wait_until(lambda: served.get("di", "qwen")["status"].get("conditions"), "a status", needs=[operator.daemon])
        served("delete", "service", "qwen")
        wait_until(lambda: served.get("service", "qwen"), "a watch to work", needs=[operator.daemon])
        assert not other.items("statefulsets")
        assert "system:serviceaccount" not in operator.daemon.log.read_text()  # which a refusal names
    finally:
        operator.daemon.kill()

    def may(namespace, *what):
        return namespace.succeeds("auth", "can-i", *what, "--as=system:serviceaccount:listed:kvpush-operator")

    assert may(served, "list", "pods")
    assert not any([may(other, "list", "pods"), may(served, "get", "secrets"), may(served, "patch", "di")])
    kubectl.helm("uninstall", "kvpush")


def test_every_value_renders_the_same_each_time_with_no_hook(bare, tmp_path):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(EVERYTHING))
    first, second = (bare.helm("template", "kvpush", paths.CHART, "-f", tmp_path / "values.yaml") for _ in range(2))
    assert first == second
    assert "helm.sh/hook" not in first
    assert not any("lookup" in path.read_text() for path in (paths.CHART / "templates").iterdir())
    objects = list(filter(None, yaml.safe_load_all(first)))
    assert [each["kind"] for each in objects if "coreos" in each["apiVersion"]].count("PodMonitor") == 2
    bare("create", "namespace", "123")
    built_in = [each for each in objects if "coreos" not in each["apiVersion"]]
    bare("-n", "", "apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=yaml.safe_dump_all(built_in))
    (pod,) = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    assert pod["imagePullSecrets"] == [{"name": "registry"}]
    assert "--image-pull-secret=registry" in pod["containers"][0]["args"]


@pytest.mark.parametrize("value", ["replica=1", "logLevel=loud", "image.repository=a b"])
def test_a_wrong_value_is_refused_by_name(bare, value):
    with pytest.raises(LabError, match=f"(?s)failed:.*schema.*{value.partition('=')[0].rpartition('.')[2]}"):
        bare.helm("template", paths.CHART, "--set", value)


def test_kustomize_installs_the_same_and_an_overlay_sets_the_image_everywhere(admin, tmp_path):
    for path, text in files_from_the_chart().items():
        assert path.read_text() == text, "run `make generate`"
    for folder in ("crds", "deploy"):
        shutil.copytree(paths.CHECKOUT / folder, tmp_path / folder)
    overlay = {
        "resources": ["deploy"],
        "images": [{"name": "localhost/kvpush", "newName": "mine/kvpush", "newTag": "1"}],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    kubectl = admin.within("kvpush-system")
    kubectl("apply", "-k", tmp_path)
    wait_until(lambda: len(kubectl.items("pods")) == 2, "the operator's pods")
    container = operator_container(kubectl)
    assert container["image"] == named(container["env"])["KVPUSH_IMAGE"]["value"] == "mine/kvpush:1"
    assert kubectl("diff", "-k", tmp_path) == ""
