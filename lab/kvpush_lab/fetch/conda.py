"""Kubernetes, Helm, Prometheus and other packages from conda-forge, with no conda client on the machine."""

import asyncio
import sys
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.errors import LabError, UnsupportedMachine
from kvpush_lab.fetch.once import build_once

BIN = paths.KUBERNETES / "bin"
KUBERNETES = [
    "coredns",
    "etcd",
    "kubernetes-client=1.34",
    "kubernetes-helm=4",
    "kubernetes-node=1.34",
    "kubernetes-server=1.34",
    "runc",
]


def fetch_kubernetes() -> None:
    _fetch(paths.KUBERNETES, "Fetch Kubernetes 1.34 and Helm", KUBERNETES)


def fetch_helm_3() -> Path:
    return _fetch(paths.LAB / "helm-3", "Fetch Helm 3", ["kubernetes-helm=3"]) / "helm"


def fetch_prometheus() -> Path:
    return _fetch(paths.LAB / "prometheus", "Fetch Prometheus", ["prometheus"]) / "prometheus"


def fetch_traefik() -> Path:
    return _fetch(paths.LAB / "traefik", "Fetch Traefik", ["traefik=3.7"]) / "traefik"


def fetch_argo_cd() -> Path:
    """Returns the folder of programs. Argo CD's one binary is also its controller, and it needs Redis and Helm 3."""
    return _fetch(paths.LAB / "argo-cd", "Fetch Argo CD", ["argocd-cli=3.4", "redis-server", "kubernetes-helm=3"])


def _fetch(folder: Path, title: str, packages: list[str]) -> Path:
    if sys.platform != "linux":
        raise UnsupportedMachine("the lab runs Kubernetes only on Linux")
    build_once(folder, title, str(packages), lambda: install_packages(folder, packages))
    return folder / "bin"


def install_packages(folder: Path, packages: list[str]) -> None:
    try:
        asyncio.run(_install(folder, packages))
    except Exception as error:  # rattler's errors have no common base
        raise LabError(f"cannot fetch {', '.join(packages)} from conda-forge: {error}") from error


async def _install(folder: Path, packages: list[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=folder, show_progress=False)
