"""The set-up that all scenarios share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kvpush_common.kinds import Manifest
from kvpush_lab import deploy, paths
from kvpush_lab.cluster import images
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.cluster.lifecycle import Cluster
from kvpush_lab.fetch.engine import fetch_engine, vllm_overlay
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.releases import RELEASES_VLLM, unpack_release
from kvpush_lab.scenarios.load import End, Exchange


@contextmanager
def lab_cluster(release: str | None = None, has_small_nodes: bool = False) -> Iterator[Kubectl]:
    """Yields the running cluster, or else a new one, with today's chart installed, or that release's with its code."""
    chart = unpack_release(release) / "charts" / "kvpush" if release else paths.CHART
    if release:  # its vLLM is fetched now, because the cluster's network has no way out
        fetch_engine()
        vllm_overlay(RELEASES_VLLM)
    cluster = Cluster(has_small_nodes=has_small_nodes)
    kubectl = cluster.kubectl
    with cluster.network() if cluster.hub_pid else cluster.running():
        with step("Install the Helm chart"):
            tag = f"--set-string=image.tag={release or images.KVPUSH_TAG}"
            deploy.install_chart(kubectl, tag, "--wait", "--timeout=120s", chart=chart)
            deploy.add_models_claim(kubectl)
        yield kubectl


def with_tenants(kubectl: Kubectl, resource: Manifest, tenants: Iterable[str]) -> Manifest:
    """Makes the Secret of those tenants' keys, and names it in the resource. Each one's key is its name."""
    name, keys = resource["metadata"]["name"], {tenant: tenant for tenant in tenants}
    kubectl.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": keys})
    resource["spec"].setdefault("router", {})["tenantKeysSecretRef"] = {"name": name}
    return resource


@contextmanager
def deployed(kubectl: Kubectl, resource: Manifest) -> Iterator[str]:
    """Applies a resource, and yields its Service's URL once it serves."""
    name = resource["metadata"]["name"]
    try:
        with step("Start the engines and the routers"):
            kubectl.apply(resource)
            deploy.wait_until_settled(kubectl, name)
            deploy.wait_for_routers(kubectl, name)
        yield deploy.service_url(kubectl, name)
    finally:
        kubectl("delete", "di", name, "--ignore-not-found")
        kubectl("delete", "pods", "--selector", f"kvpush.io/instance={name}", "--grace-period=1", "--wait=false")


def count_failures(exchanges: Iterable[Exchange]) -> int:
    """Counts the requests that did not get a whole answer, and prints the first few."""
    failed = [exchange for exchange in exchanges if exchange.end is not End.COMPLETE]
    for exchange in failed[:10]:
        console.print(f"{exchange.end}: {exchange.served} {exchange.engine} {exchange.error}", markup=False)
    return len(failed)


def wait_for_split_requests(ended: list[Exchange]) -> None:
    """Waits until the load, whose ended requests these are, has had several more split."""
    seen = len(ended)
    wait_until(lambda: sum(each.served == "split" for each in ended[seen:]) >= 8, "split requests", 120)
