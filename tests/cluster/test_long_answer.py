"""A `helm upgrade` rolls every router, while one of them serves an answer of ten minutes over HTTPS."""

import base64
import http.client
import json
import ssl
import time
from contextlib import closing

import pytest
import trustme
from yarl import URL

from kvpush_lab import client, deploy
from kvpush_lab.engines import Model
from kvpush_lab.processes import wait_until
from kvpush_lab.scenarios.apis import Answer, Api

pytestmark = [pytest.mark.qualify, pytest.mark.timeout(1500)]
ROUTERS = "kvpush.io/instance=long,kvpush.io/role=router"
STEP_SECONDS, TOKENS = 0.1, 6200


def issue(kubectl):
    """Puts a certificate of a new authority in the Secret, and returns a context that trusts only that."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    context.check_hostname, issued = False, authority.issue_cert("long.default.svc")
    files = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem}
    data = {name: base64.b64encode(pem.bytes()).decode() for name, pem in files.items()}
    kubectl.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "cert"}, "data": data})
    return context


def connect(url, context):
    connection = http.client.HTTPSConnection(URL(url).host, URL(url).port, context=context, timeout=30)
    connection.connect()
    return closing(connection)


def is_trusted(url, context):
    try:
        with connect(url, context):
            return True
    except ssl.SSLCertVerificationError:
        return False


def test_an_upgrade_and_a_new_certificate_cut_no_answer(cluster):
    kubectl, pace = cluster.kubectl, json.dumps({"pace_base_ms": 1000 * STEP_SECONDS})
    first, router = issue(kubectl), {"tlsSecretRef": {"name": "cert"}}
    kubectl.apply(deploy.lab_resource("long", Model.PACED_LONG, [f"--hf-overrides={pace}"], router=router))

    def routers():
        return {
            each["metadata"]["name"]: each["metadata"].get("deletionTimestamp")
            for each in kubectl.items("pods", ROUTERS)
        }

    try:
        deploy.wait_until_settled(kubectl, "long")
        assert kubectl.get("di", "long")["status"]["endpoint"].startswith("https://")
        url, engines, old = deploy.service_url(kubectl, "long"), deploy.engine_containers(kubectl, "long"), routers()
        with connect(url, first) as connection:
            body = Api.CHAT.body("Think for long. " * 200, TOKENS, is_streamed=True)
            connection.request("POST", Api.CHAT, json.dumps(body))
            response, began, answer = connection.getresponse(), time.monotonic(), Answer()
            second = issue(kubectl)
            pods = deploy.pod_urls(kubectl, "long", "router").values()
            for event in client.events(response):  # a client that stops reading would be cut off
                answer.add(event)
                if len(answer.text) % 50 == 0 and all(is_trusted(each, second) for each in pods):
                    break
            assert routers() == old
            deploy.install_chart(kubectl, "--set=imagePullSecrets[0].name=new")
            upgraded_at, rolled_at = time.monotonic(), None
            for event in client.events(response):
                answer.add(event)
                if not rolled_at and len(answer.text) % 50 == 0 and all(routers().get(name, True) for name in old):
                    rolled_at = time.monotonic()
        assert (answer.output_tokens, time.monotonic() - began > 600) == (TOKENS, True)
        assert upgraded_at < rolled_at < time.monotonic() - 400
        wait_until(lambda: old.keys().isdisjoint(routers()), "the old router to exit, now that it is idle", 30)
        assert (deploy.engine_containers(kubectl, "long"), is_trusted(url, second)) == (engines, True)
    finally:
        kubectl("delete", "di", "long")
