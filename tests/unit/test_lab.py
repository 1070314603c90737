"""What the lab checks before it starts a cluster."""

import re

import pytest

from kvpush_lab import paths
from kvpush_lab.cluster.images import check_pods_can_read_code
from kvpush_lab.errors import LabError


def test_a_checkout_that_pods_cannot_read_is_named_at_once(tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    monkeypatch.setattr(paths, "CHECKOUT", tmp_path)
    with pytest.raises(LabError, match=f"cannot read {re.escape(str(tmp_path))};"):
        check_pods_can_read_code()
