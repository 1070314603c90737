"""A real control plane with nothing installed."""

import pytest

from kvpush_lab.cluster.control_plane import control_plane
from kvpush_lab.fetch.conda import fetch_kubernetes
from tests.support.tiers import tier


@pytest.fixture(scope="package")
def bare(tmp_path_factory):
    with tier():
        fetch_kubernetes()
    with control_plane(tmp_path_factory.mktemp("control-plane")) as kubectl:
        yield kubectl


@pytest.fixture
def admin(bare):
    yield bare
    bare("delete", "crd", "--all")
