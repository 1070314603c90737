"""Real nodes, with the operator as a pod from the chart."""

import pytest

from kvpush_lab import deploy
from kvpush_lab.cluster.lifecycle import Cluster
from tests.support.tiers import tier


@pytest.fixture(scope="package")
def cluster():
    cluster = Cluster("test")
    with tier(), cluster.running():
        deploy.install_chart(cluster.kubectl, "--wait", "--timeout=120s")
        deploy.add_models_claim(cluster.kubectl)
        yield cluster
