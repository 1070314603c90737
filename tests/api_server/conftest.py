"""A real API server, controller manager and scheduler, with the operator under the chart's own ServiceAccount."""

import itertools
import json
import os

import pytest

from kvpush_lab import deploy
from kvpush_lab.cluster import layout
from kvpush_lab.cluster.control_plane import CA_FILE, control_plane, write_kubeconfig
from kvpush_lab.fetch.kubernetes import fetch_kubernetes
from kvpush_lab.processes import Daemon, log_tail, wait_until
from kvpush_lab.stack import KVPUSH
from tests.support.pretend_nodes import PretendKubelet, add_nodes
from tests.support.tiers import tier

NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def admin(tmp_path_factory):
    with tier():
        fetch_kubernetes()
    with control_plane(tmp_path_factory.mktemp("control-plane")) as kubectl:
        add_nodes(kubectl, layout.NODES)
        deploy.install_chart(kubectl)
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield kubectl


class Operator:
    def __init__(self, admin):
        self.folder = admin.kubeconfig.parent
        token = admin.within(deploy.OPERATOR_NAMESPACE)("create", "token", "kvpush-operator").strip()
        server = json.loads(admin.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        self.kubeconfig = write_kubeconfig(self.folder / "operator", server, self.folder / CA_FILE, {"token": token})
        self.start()

    def start(self, image="kvpush:test"):
        env = os.environ | {"KUBECONFIG": str(self.kubeconfig)}
        self.daemon = Daemon([KVPUSH, "operator", "--image", image], self.folder / "operator.log", env)

    def restart(self, **options):
        self.daemon.kill()
        self.start(**options)


@pytest.fixture(scope="package")
def operator(admin):
    operator = Operator(admin)
    yield operator
    operator.daemon.kill()


@pytest.fixture
def kubectl(admin):
    """In a namespace of the test's own, whose pods are removed afterwards to free the nodes."""
    kubectl = admin.within(f"test-{next(NUMBERS)}")
    kubectl("create", "namespace", kubectl.namespace)
    yield kubectl
    kubectl("delete", "di,statefulsets,deployments,replicasets", "--all", "--wait=false")
    wait_until(lambda: PretendKubelet(kubectl).remove_all_pods(), "the test's pods to go")


@pytest.fixture
def eventually(kubectl, operator):
    def eventually(condition, kubelet=None, timeout=30):
        def check():
            if kubelet:
                kubelet.step()
            return condition()

        try:
            return wait_until(check, "the operator", timeout, [operator.daemon])
        except Exception:
            print(kubectl("get", "di", "-o", "yaml"), kubectl("get", "all"), log_tail(operator.daemon.log))
            raise

    return eventually
