"""Logging in to Kubernetes, from a kubeconfig."""

import json
import ssl

import pytest

from kvpush_common.kube import KubeError, connect
from kvpush_operator.observe.watches import ConnectionInfo


@pytest.fixture
def log_in_as(tmp_path, monkeypatch):
    def log_in_as(user):
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
            "users": [{"name": "c", "user": user}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        return connect()

    return log_in_as


async def test_a_credential_plugin_that_fails_is_quoted(log_in_as):
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "sh",
        "args": ["-c", "echo SSO expired >&2; exit 1"],
    }
    with pytest.raises(KubeError, match=r"exec plugin failed.*SSO expired"):
        async with log_in_as({"exec": plugin}):
            pass


async def test_both_clients_verify_certificates_but_not_as_strictly_as_python_3_13(log_in_as, monkeypatch):
    usual, made = ssl.create_default_context, []

    def strict(*arguments, **options):
        made.append(usual(*arguments, **options))
        made[-1].verify_flags |= ssl.VERIFY_X509_STRICT
        return made[-1]

    monkeypatch.setattr(ssl, "create_default_context", strict)
    async with log_in_as({"token": "t"}):
        ConnectionInfo(server="https://127.0.0.1:1").as_ssl_context()
    assert [(each.verify_mode, each.verify_flags & ssl.VERIFY_X509_STRICT) for each in made] == [
        (ssl.CERT_REQUIRED, 0)
    ] * 2
