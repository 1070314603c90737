import pytest

from kvpush_connector.contract import PREFLIGHT_VARIABLE
from kvpush_connector.internal_key import KEY_FILE_VARIABLE
from kvpush_operator.api import reserved
from kvpush_operator.api.resource import InvalidResource, read_inference
from tests.support.resources import children, engine_pod, resource
from tests.support.verdicts import ACCEPTED, IN_ONE_ROLE_ALONE, REFUSED, RUST_FRONTEND


@pytest.mark.parametrize(("manifest", "path"), REFUSED)
def test_a_bad_resource_is_refused_with_its_fields_path(manifest, path):
    with pytest.raises(InvalidResource) as refusal:
        read_inference(manifest)
    assert refusal.value.problems[0].partition(": ")[0] in (path, f"metadata.{path}")


@pytest.mark.parametrize("manifest", ACCEPTED)
def test_a_near_miss_is_rendered(manifest):
    assert children(manifest)


def test_a_stored_resource_that_the_first_release_accepted_is_still_run():
    assert all(read_inference(manifest, is_stored=True) for manifest in [*IN_ONE_ROLE_ALONE, RUST_FRONTEND])


def test_every_variable_that_tells_an_engine_who_it_is_is_reserved():
    ours = {
        variable["name"]
        for variable in engine_pod(prefill={"parallelism": {"tensor": 16}})["spec"]["containers"][0]["env"]
    }
    ours |= {PREFLIGHT_VARIABLE, KEY_FILE_VARIABLE}  # which only some pods have
    assert {name for name in ours if name.startswith(("KVPUSH", "VLLM"))} == set(
        reserved.OWNED_VARIABLES["kvpush sets this variable"].split()
    )


@pytest.mark.parametrize("odd", [{"ports": [1]}, {"ports": [{"containerPort": []}]}, {"securityContext": "none"}])
def test_a_misshapen_template_is_left_for_the_api_server_or_the_gate_to_refuse(odd):
    assert children(resource(engine={"podTemplate": {"spec": {"containers": [{"name": "vllm", **odd}]}}}))


def test_a_malformed_quantity_gets_one_plain_error():
    with pytest.raises(InvalidResource) as raised:
        read_inference(resource(prefill={"kvOffload": {"cpu": "64GB"}}))
    assert raised.value.problems == ["spec.prefill.kvOffload.cpu: must be a Kubernetes quantity, such as 64Gi"]
