"""Decides who may call an engine's HTTP port."""

import contextlib
import os
from pathlib import Path

from kvpush_connector.asgi import Scope
from kvpush_connector.internal_key import KEY_FILE_VARIABLE, TOKEN_HEADER, InternalKey, engines_key, is_loopback

OPEN_PATHS = ("/health", "/metrics")  # for the kubelet and Prometheus
TOKEN_NAME = TOKEN_HEADER.lower().encode()
REFUSAL = "This engine serves only its own routers. Send requests to the Service that has the resource's name."


def may_enter(scope: Scope) -> bool:
    """It goes by the connection's own end, because the caller's address can be rewritten by a header."""
    key, own_host = engines_key(), scope["server"][0]
    if key is None or is_loopback(own_host) or (scope.get("method") == "GET" and scope["path"] in OPEN_PATHS):
        return True
    if not (offered := dict(scope["headers"]).get(TOKEN_NAME, b"").decode("latin-1")):
        return False
    return key.opens(own_host, offered) or _opens_with_newer_key(own_host, offered)


def is_probe(scope: Scope) -> bool:
    """Whether it says that it is a kubelet's probe. Pod templates often point those at /v1/models, and have no key."""
    return scope.get("method") == "GET" and dict(scope["headers"]).get(b"user-agent", b"").startswith(b"kube-probe/")


def _opens_with_newer_key(own_host: str, offered: str) -> bool:
    """If the key's Secret is replaced, new routers must still reach the engines that are running."""
    with contextlib.suppress(OSError, ValueError):
        return InternalKey.read(Path(os.environ[KEY_FILE_VARIABLE])).opens(own_host, offered)
    return False
