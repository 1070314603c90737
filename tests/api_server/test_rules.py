"""The API server gives the verdicts that `kvpush render` gives in tests/unit/operator/test_rules.py."""

import json

import pytest

from kvpush_lab.errors import LabError
from tests.support.verdicts import ACCEPTED, REFUSED

TRY = ("create", "--dry-run=server", "--validate=strict", "-f", "-")


@pytest.mark.parametrize(("manifest", "path"), REFUSED)
def test_a_bad_resource_is_refused_with_its_fields_path(admin, manifest, path):
    with pytest.raises(LabError) as refusal:
        admin(*TRY, stdin=json.dumps(manifest))
    assert path in str(refusal.value)


@pytest.mark.parametrize("manifest", ACCEPTED)
def test_a_near_miss_is_accepted(admin, manifest):
    assert "created" in admin(*TRY, stdin=json.dumps(manifest))
