"""Installs the chart into the lab's cluster, and writes resources that run there."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.labels import HTTP_PORT
from kvpush_connector.contract import Role
from kvpush_connector.internal_key import InternalKey
from kvpush_lab import client, paths
from kvpush_lab.client import Scrape
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import Model, Servable, default_backend
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.models import REAL_MODEL
from kvpush_lab.processes import wait_until
from kvpush_operator.api.profiles import Backend
from kvpush_operator.engines import endpoints_of
from kvpush_operator.manifests.installation import DEFAULT_NAMESPACE
from kvpush_operator.manifests.internal_key import SECRET_NAME
from kvpush_operator.views.pods import Pod

MODELS_CLAIM = "models"


def install_chart(kubectl: Kubectl, *flags: str, chart: Path = paths.CHART) -> None:
    image = [f"--set=image.repository={images.KVPUSH_REPOSITORY}", f"--set=image.tag={images.KVPUSH_TAG}"]
    release = ["kvpush", str(chart), "--create-namespace"]
    kubectl.within(DEFAULT_NAMESPACE).helm("upgrade", "--install", *release, *image, *flags)


def add_models_claim(kubectl: Kubectl) -> None:
    """Adds a claim on the lab's models folder, which holds a hub cache and the other models."""
    name = f"{MODELS_CLAIM}-{kubectl.namespace}"
    common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = common | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(paths.MODELS)}}
    claim = common | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
    kubectl.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": MODELS_CLAIM}, "spec": claim},
    )
    kubectl("wait", "--for=jsonpath={.status.phase}=Bound", f"pvc/{MODELS_CLAIM}", "--timeout=60s")


def always_split(resource: Manifest) -> Manifest:
    """For a story about handoffs. With flexible roles, a fleet that is nearly idle has no need of any."""
    resource["spec"].setdefault("router", {})["roles"] = "Fixed"
    return resource


def lab_resource(
    name: str, model: Servable, flags: Sequence[str] = (), backend: Backend | None = None, /, **spec: Any
) -> Manifest:
    """Builds a resource with the default p5en profile, but over TCP, since the nodes' EFAs carry nothing."""
    real = {"uri": f"hf://{REAL_MODEL}", "cacheClaimName": MODELS_CLAIM}
    on_the_claim = {"uri": f"pvc://{MODELS_CLAIM}{model.source.removeprefix(str(paths.MODELS))}"}
    base: dict[str, Manifest] = {
        "model": real if model is Model.REAL else on_the_claim,
        "engine": {"image": images.VLLM, "args": [*model.flags, *flags]},
    }
    if (backend or default_backend()) is Backend.LIBFABRIC:
        base["engine"]["env"] = [{"name": "FI_PROVIDER", "value": "tcp"}]
    else:
        base["kvTransfer"] = {"backend": Backend.UCX.value}
    return {
        "apiVersion": kinds.INFERENCE.api_version,
        "kind": kinds.INFERENCE.name,
        "metadata": {"name": name},
        "spec": base | {field: base[field] | value if field in base else value for field, value in spec.items()},
    }


def current_conditions(kubectl: Kubectl, name: str) -> dict[str, Manifest]:
    """Returns the conditions by type. There are none until the operator has seen the current spec."""
    resource = kubectl.get("di", name)
    status = resource.get("status", {})
    is_current = status.get("observedGeneration") == resource["metadata"]["generation"]
    return {condition["type"]: condition for condition in status["conditions"]} if is_current else {}


def wait_until_settled(kubectl: Kubectl, name: str, timeout: float = 400) -> None:
    """Waits until the current spec is fully rolled out and serving."""

    def is_settled() -> bool:
        now = current_conditions(kubectl, name)
        return bool(now) and (now["Ready"]["status"], now["Progressing"]["status"]) == ("True", "False")

    try:
        wait_until(is_settled, f"{name} to be ready", timeout, interval=1)
    except LabError as error:
        # The cluster is usually removed next, so this is the last chance to show the cause.
        conditions = current_conditions(kubectl, name).values()
        lines = (f"\n  {one['type']}={one['status']} {one['reason']}: {one['message']}" for one in conditions)
        raise LabError(f"{error}{''.join(lines)}") from error


def wait_for_routers(kubectl: Kubectl, name: str) -> None:
    """Waits until every router has warmed every pair, which takes seconds with a real model on the CPU."""

    def all_know() -> bool:
        endpoints = endpoints_of(pod for pod in map(Pod.parse, engine_pods(kubectl, name)) if not pod.is_terminating)
        pairs = math.prod(sum(each.role is role for each in endpoints if each.url) for role in Role)
        routers = pod_urls(kubectl, name, labels.ROUTER_ROLE).values()
        return all(Scrape(url).total("kvpush_router_pairs") == pairs for url in routers)

    wait_until(all_know, "the routers to warm the pairs", timeout=120, interval=0.5)


def service_url(kubectl: Kubectl, name: str) -> str:
    service = kubectl.get("service", name)["spec"]
    return f"http://{service['clusterIP']}:{service['ports'][0]['port']}"


def engine_pods(kubectl: Kubectl, name: str) -> list[Manifest]:
    return kubectl.items("pods", f"{labels.INSTANCE}={name},{labels.ROLE} in ({','.join(Role)})")


def engine_containers(kubectl: Kubectl, name: str, role: Role | None = None) -> set[str]:
    """The ids of the vLLM containers, in the pods that are not being deleted. A restart changes them."""
    pods = (pod for pod in engine_pods(kubectl, name) if "deletionTimestamp" not in pod["metadata"])
    pods = (pod for pod in pods if role in (None, kinds.label(pod, labels.ROLE)))
    return {
        each["containerID"]
        for pod in pods
        for each in pod["status"].get("containerStatuses", ())
        if "containerID" in each
    }


def wait_for_problem(kubectl: Kubectl, name: str, reason: str, timeout: float = 300) -> str:
    """Waits until the resource is Degraded for that reason, and returns the message."""

    def message() -> str | None:
        degraded = current_conditions(kubectl, name).get("Degraded", {})
        return degraded["message"] if degraded.get("reason") == reason else None

    return wait_until(message, f"{name} to report {reason}", timeout, interval=1)


def internal_key(kubectl: Kubectl, name: str) -> InternalKey | None:
    entries = (kubectl.get("secret", SECRET_NAME) or {}).get("data", {})
    return InternalKey(base64.b64decode(entries[name]).decode()) if name in entries else None


def pod_urls(kubectl: Kubectl, name: str, role: str) -> dict[str, str]:
    """From here on, the lab's client calls those pods with their internal key."""
    pods = kubectl.items("pods", f"{labels.INSTANCE}={name},{labels.ROLE}={role}")
    running = [pod for pod in pods if "podIP" in pod["status"] and "deletionTimestamp" not in pod["metadata"]]
    if key := internal_key(kubectl, name):
        client.internal_keys |= {pod["status"]["podIP"]: key for pod in running}
    return {pod["metadata"]["name"]: f"http://{pod['status']['podIP']}:{HTTP_PORT}" for pod in running}
