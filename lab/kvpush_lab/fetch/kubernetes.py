"""Kubernetes, Helm, runc and CoreDNS from conda-forge, with no conda client on the machine."""

import asyncio
import sys

from kvpush_lab import paths
from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.fetch.once import build_once

BIN = paths.KUBERNETES / "bin"
PACKAGES = [
    "coredns",
    "etcd",
    "kubernetes-client=1.34",
    "kubernetes-helm=4",
    "kubernetes-node=1.34",
    "kubernetes-server=1.34",
    "runc",
]


def fetch_kubernetes() -> None:
    if sys.platform != "linux":
        raise UnsupportedMachine("the lab runs Kubernetes only on Linux")
    build_once(paths.KUBERNETES, "Fetch Kubernetes 1.34 and Helm", str(PACKAGES), lambda: asyncio.run(_install()))


async def _install() -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=paths.KUBERNETES, show_progress=False)
