"""Gives the fleet's resources the pod objects that Kubernetes would, and pages for the operator to read from them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from prometheus_client import generate_latest

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_common.router_contract import REPORT_ROUTE, Contact, RouterReport
from kvpush_connector.contract import IDENTITY_ROUTE, METRICS_ROUTE, Connector, Identity, Role
from kvpush_connector.metrics import PushMetrics, PushRecord
from kvpush_lab.pretend_pods import PretendPods, pod_address
from kvpush_router.telemetry.metrics import Metrics

PODS_EACH = 4  # a prefill engine, a decode engine and two routers
PODS_PER_NODE = 16
AT_ONCE = 4


async def build_pods(kube: Kube, namespace: str) -> list[Manifest]:
    """Builds each StatefulSet's and Deployment's pods from its template, on a node, with an address, and Ready."""
    owners = [each for kind in (kinds.STATEFUL_SET, kinds.DEPLOYMENT) for each in (await kube.list(kind, namespace))[0]]
    owners.sort(key=lambda owner: owner["metadata"]["name"])
    replicas = [(owner, ordinal) for owner in owners for ordinal in range(owner["spec"]["replicas"])]
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": owner["spec"]["template"]["metadata"]
            | {"name": f"{owner['metadata']['name']}-{ordinal}", "namespace": namespace},
            "spec": owner["spec"]["template"]["spec"] | {"nodeName": f"node-{number // PODS_PER_NODE}"},
            "status": {
                "podIP": pod_address(number),
                "phase": "Running",
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        for number, (owner, ordinal) in enumerate(replicas)
    ]


def add_pages(server: PretendPods, pods: list[Manifest]) -> None:
    """The pages come from the router's and the connector's own code. They are those of an idle fleet."""
    by_resource = defaultdict(list)
    for pod in pods:
        by_resource[kinds.label(pod, labels.INSTANCE)].append(pod)
    router_page = generate_latest(Metrics().registry)
    for own in by_resource.values():
        for pod in own:
            pages = _router_pages(own, router_page) if _role(pod) == labels.ROUTER_ROLE else _engine_pages(own, pod)
            server.pages |= {(pod["status"]["podIP"], path): page for path, page in pages}


async def create_pods(kube: Kube, namespace: str, pods: list[Manifest]) -> None:
    await kube.create(kinds.SERVICE_ACCOUNT, {"metadata": {"name": "default", "namespace": namespace}})
    for node in {pod["spec"]["nodeName"] for pod in pods}:
        await kube.create(kinds.NODE, {"metadata": {"name": node}})
    turns = asyncio.Semaphore(AT_ONCE)

    async def create(pod: Manifest) -> None:
        async with turns:
            await kube.create(kinds.POD, pod)
            await kube.merge_patch(kinds.POD, namespace, pod["metadata"]["name"], {"status": pod["status"]}, "/status")

    await asyncio.gather(*map(create, pods))


def _router_pages(own: list[Manifest], metrics: bytes) -> Iterator[tuple[str, bytes]]:
    engines = (f"http://{pod['status']['podIP']}:{labels.HTTP_PORT}" for pod in own if _role(pod) != labels.ROUTER_ROLE)
    yield REPORT_ROUTE, msgspec.json.encode(RouterReport(None, dict.fromkeys(engines, Contact.SERVING)))
    yield "/metrics", metrics


def _engine_pages(own: list[Manifest], pod: Manifest) -> Iterator[tuple[str, bytes]]:
    role, metrics = Role(_role(pod)), PushMetrics()
    identity = Identity(f"{pod['metadata']['name']}.1", role, Connector.KV_PUSH, pod["status"]["podIP"], 5600, 1)
    for peer in (peer for peer in own if role is Role.PREFILL and _role(peer) == Role.DECODE):
        for tokens in (64, 1024):
            metrics.record(
                PushRecord(f"{peer['metadata']['name']}.1", True, 0.002 + tokens * 2e-6, tokens * 10**5, tokens)
            )
    yield IDENTITY_ROUTE, msgspec.json.encode(identity)
    yield METRICS_ROUTE, generate_latest(metrics)


def _role(pod: Manifest) -> str:
    return kinds.label(pod, labels.ROLE)
