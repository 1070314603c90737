"""A real API server, controller manager and scheduler, with the operator under the chart's own ServiceAccount."""

import itertools

import pytest

from kvpush_lab import deploy
from kvpush_lab.cluster import layout
from kvpush_lab.cluster.control_plane import control_plane
from kvpush_lab.fetch.conda import fetch_kubernetes
from kvpush_lab.operator_process import OperatorProcess
from kvpush_lab.processes import log_tail, wait_until
from tests.support.cluster_state import PATIENCE_SECONDS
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


@pytest.fixture(scope="package")
def operator(admin):
    operator = OperatorProcess(admin).start()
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
    def eventually(condition, kubelet=None):
        def check():
            if kubelet:
                kubelet.step()
            return condition()

        try:
            return wait_until(check, "the operator", PATIENCE_SECONDS, [operator.daemon])
        except Exception:
            print(kubectl("get", "di", "-o", "yaml"), kubectl("get", "all"), log_tail(operator.daemon.log))
            raise

    return eventually
