import json

import pytest
import yaml

from kvpush_lab import paths
from kvpush_lab.processes import run
from kvpush_lab.stack import KVPUSH

FOLDER = paths.CHECKOUT / "examples"
OTHER_PROJECTS = ("argocd", "eks", "flux")  # whose CRDs the lab does not have; nor has it KEDA's or the Gateway API's
EXAMPLES = [path for path in sorted(FOLDER.rglob("*.yaml")) if path.parent.name not in OTHER_PROJECTS]
EXAMPLES.remove(FOLDER / "gateway" / "inference-pool.yaml")
EXAMPLES.remove(FOLDER / "keda" / "schedule.yaml")
TRY = ("apply", "--dry-run=server", "--validate=strict", "-f", "-")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_api_server_accepts_each_example_and_what_it_renders_to(admin, path):
    documents = [
        document
        for document in yaml.safe_load_all(path.read_text())
        if document["kind"] not in ("HTTPRoute", "ScaledObject")
    ]
    assert admin(*TRY, stdin="".join(map(json.dumps, documents))).count("created") == len(documents)
    if any(document["kind"] == "DisaggregatedInference" for document in documents):
        assert "statefulset" in admin(*TRY, stdin=run(KVPUSH, "render", "-f", path))


def test_the_chart_takes_the_values_of_the_argo_cd_example(admin):
    source = yaml.safe_load((FOLDER / "argocd" / "operator.yaml").read_text())["spec"]["source"]
    values = [f"--set-json={name}={json.dumps(value)}" for name, value in source["helm"]["valuesObject"].items()]
    assert "amazonaws.com/kvpush:" in admin.helm("template", paths.CHECKOUT / source["path"], *values)
