"""Every name that a release offered to users is still there. CONTRIBUTING.md lists these parts."""

import json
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
    "python": 400,
}


@pytest.fixture(scope="module")
def surfaces(released, today):
    return [json.loads(tree.python(Path(__file__).with_name("list_surface.py"))) for tree in (released, today)]


@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_gone_or_changed(surfaces, part):
    before, now = (set(surface[part]) for surface in surfaces)
    assert len(before) >= PARTS[part]
    assert sorted(before - now) == []
