import json

import pytest
import yaml

from kvpush_lab import deploy, paths
from kvpush_lab.engines import Model
from kvpush_lab.generate import files_from_the_model
from kvpush_operator.api.crd import build_crd
from kvpush_operator.api.profiles import Backend


@pytest.mark.parametrize(("path", "text"), files_from_the_model().items(), ids=lambda value: getattr(value, "name", ""))
def test_generated_files_are_current(path, text):
    assert path.read_text() == text, "run `make generate`"


def test_every_field_is_described_for_kubectl_explain():
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if not field.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(field, f"{path}.{name}")

    assert not list(undescribed(build_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"], ""))


def test_the_crd_fits_the_annotation_that_a_client_side_apply_keeps_it_in():
    assert len(json.dumps(build_crd())) < 262_144 / 2


def test_the_labs_example_is_the_resource_that_the_demo_and_the_cluster_tests_start_from():
    example = yaml.safe_load((paths.CHECKOUT / "examples" / "lab.yaml").read_text())
    assert example == deploy.always_split(deploy.lab_resource("smol", Model.REAL, (), Backend.LIBFABRIC))
