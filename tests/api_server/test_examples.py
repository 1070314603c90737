import pytest

from kvpush_lab import paths
from kvpush_lab.processes import run
from kvpush_lab.stack import KVPUSH

EXAMPLES = sorted((paths.CHECKOUT / "examples").rglob("*.yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_api_server_accepts_each_example_and_what_it_renders_to(admin, path):
    check = ["apply", "--dry-run=server", "--validate=strict", "-f", "-"]
    assert "created" in admin(*check, stdin=path.read_text())
    if "kind: DisaggregatedInference" in path.read_text():
        assert "statefulset" in admin(*check, stdin=run(KVPUSH, "render", "-f", path))
