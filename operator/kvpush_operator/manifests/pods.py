"""Pieces that engine and router pods share."""

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_operator.api.spec import SecretKeyRef

# How long a stopping pod goes on taking requests, while the news of it reaches those who send them.
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
PRE_STOP_SECONDS = 3
PRE_STOP = {"preStop": {"sleep": {"seconds": PRE_STOP_SECONDS}}}
HTTP_CONTAINER_PORT = {"name": labels.HTTP_PORT_NAME, "containerPort": labels.HTTP_PORT}

RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def grace_period(drain_seconds: int) -> int:
    return PRE_STOP_SECONDS + drain_seconds + 15  # and time to exit


def http_probe(path: str, period: int, failures: int, timeout: int = 5, port: str = labels.HTTP_PORT_NAME) -> Manifest:
    target = {"path": path, "port": port}
    return {"httpGet": target, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": timeout}


def env_value(name: str, value: str) -> Manifest:
    return {"name": name, "value": value}


def env_field(name: str, path: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def env_secret(name: str, reference: SecretKeyRef) -> Manifest:
    return {"name": name, "valueFrom": {"secretKeyRef": reference.explicit()}}


def without_empty(manifest: Manifest) -> Manifest:
    return {name: value for name, value in manifest.items() if value not in (None, [], {})}
