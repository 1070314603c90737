"""Real nodes, with the operator as a pod from the chart."""

import pytest

from kvpush_lab import deploy
from kvpush_lab.cluster.lifecycle import Cluster
from kvpush_lab.fetch.conda import fetch_prometheus
from tests.support.tiers import tier


@pytest.fixture(scope="package")
def prometheus_program():
    with tier():
        return fetch_prometheus()


@pytest.fixture(scope="package")
def cluster(prometheus_program):  # which must be fetched first: the cluster's network has no way out
    cluster = Cluster("test")
    with tier(), cluster.running():
        deploy.install_chart(cluster.kubectl, "--wait", "--timeout=120s")
        deploy.add_models_claim(cluster.kubectl)
        yield cluster
