"""`kvpush render` accepts a resource exactly if the real API server takes it, its children and their pods."""

import http.client
import json
import ssl
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings

from kvpush_cli.validation.refusals import find_refusals
from kvpush_common import kinds
from kvpush_operator.act.applier import KINDS_BY_NAME
from kvpush_operator.api.resource import InvalidResource, read_inference
from tests.support.resources import children
from tests.support.templates import PIECES, mixed_resources, resource_with

KINDS = KINDS_BY_NAME | {kind.name: kind for kind in (kinds.INFERENCE, kinds.POD)}
WITH_FREE_FORM_PARTS = ("StatefulSet", "Deployment", "Service", "NetworkPolicy")


@pytest.fixture(scope="module")
def refusal_of(admin):
    """Tries a server-side apply, over one connection, since kubectl would take minutes."""
    config = json.loads(admin.kubeconfig.read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    context = ssl.create_default_context(cafile=cluster["certificate-authority"])
    context.load_cert_chain(user["client-certificate"])
    connection = http.client.HTTPSConnection(urlsplit(cluster["server"]).netloc, context=context)

    def refusal_of(manifest):
        path = KINDS[manifest["kind"]].path("default", manifest["metadata"]["name"])
        query, headers = (
            "?dryRun=All&fieldManager=test&fieldValidation=Strict",
            {"Content-Type": "application/apply-patch+yaml"},
        )
        connection.request("PATCH", path + query, json.dumps(manifest), headers)
        reply = json.load(connection.getresponse())
        return reply["message"] if reply["kind"] == "Status" else None

    yield refusal_of
    connection.close()


def renders(manifest):
    try:
        return not find_refusals(manifest, read_inference(manifest))
    except InvalidResource:
        return False


def objects_of(manifest):
    yield manifest
    for child in (child for child in children(manifest) if child["kind"] in WITH_FREE_FORM_PARTS):
        yield child
        if template := child["spec"].get("template"):
            pod = template["spec"] | {"serviceAccountName": "default"}  # the routers' own has not been made
            yield {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": "pod"}, "spec": pod}


def disagreement(manifest, refusal_of):
    refusal = next(filter(None, map(refusal_of, objects_of(manifest))), None)
    if renders(manifest) != (refusal is None):
        return refusal or f"the API server takes {manifest['spec']}"
    if refusal is None:
        made = children(manifest)
        templates = [child["spec"]["template"] for child in made if "template" in child.get("spec", {})]
        for service in (child["spec"] for child in made if child["kind"] == "Service"):
            (pod,) = (each for each in templates if service["selector"].items() <= each["metadata"]["labels"].items())
            assert service["ports"][0]["targetPort"] in [
                port.get("name") for port in pod["spec"]["containers"][0]["ports"]
            ]
    return None


def test_each_piece_alone(refusal_of):
    assert [found for piece in PIECES if (found := disagreement(resource_with("decode", [piece]), refusal_of))] == []


def test_pieces_together(refusal_of):
    # A piece that is wrong alone would hide the others. Those that refer to another piece may become right.
    usable = [
        piece
        for piece in PIECES
        if renders(resource_with("decode", [piece])) or piece[1] in ("volumeMounts", "resources")
    ]

    @settings(max_examples=60)
    @given(mixed_resources(usable))
    def holds(manifest):
        assert not disagreement(manifest, refusal_of)

    holds()
