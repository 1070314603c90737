"""The real Traefik, as a plain process beside the lab's cluster, serving one Gateway through its Gateway API provider.

The Gateway API's own CRDs are in no package. These have no validation, but have the defaults that Traefik relies on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpush_common.kinds import Manifest
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import Daemon, free_port, wait_until

GROUP, GATEWAY = "gateway.networking.k8s.io", "your-gateway"  # as the examples name it


def _object(**properties: Manifest) -> Manifest:
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}


def _list_of(**properties: Manifest) -> Manifest:
    return {"type": "array", "items": _object(**properties)}


def _text(default: str) -> Manifest:
    return {"type": "string", "default": default}


_BACKENDS = _list_of(group=_text(""), kind=_text("Service"), weight={"type": "integer", "default": 1})
_ROUTES = _object() | {"default": {"namespaces": {"from": "Same"}}}
SPECS = {
    "GatewayClass": ("gatewayclasses", _object()),
    "Gateway": ("gateways", _object(listeners=_list_of(allowedRoutes=_ROUTES))),
    "HTTPRoute": (
        "httproutes",
        _object(parentRefs=_list_of(group=_text(GROUP), kind=_text("Gateway")), rules=_list_of(backendRefs=_BACKENDS)),
    ),
    # Traefik does not start unless it can watch these too.
    "GRPCRoute": ("grpcroutes", _object()),
    "TLSRoute": ("tlsroutes", _object()),
    "ReferenceGrant": ("referencegrants", _object()),
    "BackendTLSPolicy": ("backendtlspolicies", _object()),
}


@contextmanager
def traefik(kubectl: Kubectl, program: Path, folder: Path) -> Iterator[str]:
    """Yields the Gateway's URL. Traefik has its default settings, and keeps CRDs that the cluster has already."""
    if not kubectl.get("crd", f"httproutes.{GROUP}"):
        kubectl.apply(*map(_crd, SPECS))
        kubectl("wait", "--for=condition=Established", "crd", "--all")
    port, about = free_port(), {"apiVersion": f"{GROUP}/v1", "metadata": {"name": GATEWAY}}
    listeners = [{"name": "web", "protocol": "HTTP", "port": port}]
    kubectl.apply(
        {**about, "kind": "GatewayClass", "spec": {"controllerName": "traefik.io/gateway-controller"}},
        {**about, "kind": "Gateway", "spec": {"gatewayClassName": GATEWAY, "listeners": listeners}},
    )
    flags = [f"--entryPoints.web.address=127.0.0.1:{port}", "--providers.kubernetesGateway", "--log.level=INFO"]
    flags += ["--global.checkNewVersion=false", "--global.sendAnonymousUsage=false"]  # nothing may leave the machine
    daemon = Daemon([program, *flags], folder / "traefik.log", kubectl.environment())

    def is_programmed() -> bool:
        conditions = kubectl.get(f"gateways.{GROUP}", GATEWAY).get("status", {}).get("conditions", ())
        return any((each["type"], each["status"]) == ("Programmed", "True") for each in conditions)

    try:
        wait_until(is_programmed, f"Traefik to take the Gateway; see {daemon.log}", needs=[daemon], interval=0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        daemon.kill()


def _crd(kind: str) -> Manifest:
    plural, spec = SPECS[kind]
    version = {"served": True, "subresources": {"status": {}}, "schema": {"openAPIV3Schema": _object(spec=spec)}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{GROUP}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version | {"name": name, "storage": name == "v1"} for name in ("v1", "v1beta1")],
        },
    }
