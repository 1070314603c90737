"""Every name that a release offered to users is still there. CONTRIBUTING.md lists these parts."""

import json
import math
from pathlib import Path

import pytest

# With how many facts each had in the first release, at least, so that a part cannot pass by being empty.
PARTS = {
    "resource fields": 300,
    "chart values": 50,
    "commands and flags": 50,
    "routes": 14,
    "headers": 10,
    "reasons": 50,
    "metrics": 25,
    "what pods name": 25,
}
# Defaults that have changed on purpose, each with the name under which CHANGELOG.md gives its upgrade step.
CHANGED = {
    "router --drain-timeout defaults to 120": "--drain-timeout",
    "router --min-remote-prefill-tokens defaults to 256": "--min-remote-prefill-tokens",
    "router --isolate-tenant-caches defaults to False": "--no-isolate-tenant-caches",
    "v1alpha1.spec.router defaults in isolateTenantCaches to false": "isolateTenantCaches",
    "v1alpha1.spec.router.isolateTenantCaches defaults to false": "isolateTenantCaches",
}


@pytest.fixture(scope="module")
def surfaces(released, today):
    return [json.loads(tree.python(Path(__file__).with_name("list_surface.py"))) for tree in (released, today)]


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_gone_or_changed(surfaces, part):
    before, now = (set(surface[part]) for surface in surfaces)
    assert len(before) >= PARTS[part]
    assert sorted(before - now - CHANGED.keys()) == []


def test_each_changed_default_has_its_upgrade_step(today):
    changelog = (today.root / "CHANGELOG.md").read_text()
    assert [name for name in CHANGED.values() if name not in changelog] == []


def test_no_bound_is_new_or_narrower(surfaces):
    before, now = (surface["bounds"] for surface in surfaces)
    released_fields = {
        fact.partition(":")[0] for part in ("resource fields", "chart values") for fact in surfaces[0][part]
    }
    on_released_fields = {bound: value for bound, value in now.items() if bound.rpartition(" ")[0] in released_fields}
    assert len(on_released_fields) >= 50
    assert [bound for bound, value in on_released_fields.items() if value < before.get(bound, math.inf)] == []
