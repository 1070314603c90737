"""Brings a cluster with real nodes up and down, from outside its namespaces."""

import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.cluster import cgroups, images, layout
from kvpush_lab.cluster.control_plane import KUBECONFIG
from kvpush_lab.cluster.hub import NAMESPACES
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import default_backend
from kvpush_lab.errors import LabError, UnsupportedMachine
from kvpush_lab.fetch.conda import fetch_kubernetes
from kvpush_lab.fetch.debian import fetch_node_tools, tool_environment
from kvpush_lab.fetch.engine import fetch_engine
from kvpush_lab.fetch.models import fetch_models, fetch_tiny_models
from kvpush_lab.processes import Daemon, libc, run, wait_until
from kvpush_lab.progress import step

CLONE_NEWNET = 0x40000000


def check_nodes_can_run() -> None:
    if sys.platform != "linux" or not shutil.which("apt-get"):
        raise UnsupportedMachine("real nodes need Debian or Ubuntu")
    if os.geteuid() != 0:
        raise UnsupportedMachine("real nodes need root")
    probe = subprocess.run(["unshare", "--net", *NAMESPACES, "true"], capture_output=True, text=True, check=False)
    if probe.returncode:
        raise UnsupportedMachine(f"real nodes need namespaces of their own: {probe.stderr.strip()}")


def fetch_cluster() -> None:
    fetch_kubernetes()
    fetch_engine()
    fetch_models()
    fetch_tiny_models()
    default_backend()  # which fetches libfabric, if it can run here
    fetch_node_tools()


@contextmanager
def private_network(address: str) -> Iterator[None]:
    """Moves this thread, and what it starts, to a new network that has only loopback and this address."""
    check_nodes_can_run()
    fetch_node_tools()
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(CLONE_NEWNET):
            raise UnsupportedMachine("a network namespace cannot be made")
        try:
            run("ip", "link", "set", "lo", "up", env=tool_environment())
            run("ip", "address", "add", address, "dev", "lo", env=tool_environment())
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)


class Cluster:
    def __init__(self, name: str = "cluster", has_small_nodes: bool = False) -> None:
        self._nodes = layout.ALL_NODES if has_small_nodes else layout.NODES
        self.folder = paths.RUNS / name
        self.kubectl = Kubectl(self.folder / KUBECONFIG)  # works only inside `network()`

    @property
    def hub_pid(self) -> int | None:
        """Returns the hub's process id. It checks the command line, so that a reused id is never signalled."""
        try:
            launcher = (self.folder / "pid").read_text()
            (hub,) = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
            return int(hub) if bytes(self.folder) in Path(f"/proc/{hub}/cmdline").read_bytes().split(b"\0") else None
        except (OSError, ValueError):
            return None

    def up(self, outlive_us: bool = False) -> None:
        check_nodes_can_run()
        images.check_pods_can_read_code()
        if self.hub_pid:
            raise LabError("the lab's cluster is already up; `kvpush-lab down` removes it")
        fetch_cluster()
        self.down()  # whatever a crash left behind
        try:
            with step(f"Start Kubernetes with real nodes (cgroup v{2 if cgroups.is_v2() else 1})"):
                self._start(outlive_us)
        except BaseException:
            self.down(keep_logs=True)
            raise

    def down(self, keep_logs: bool = False) -> None:
        if hub := self.hub_pid:
            os.kill(hub, signal.SIGKILL)  # it is the first process of its namespace, so all the others die with it
            wait_until(lambda: not self.hub_pid, "the cluster to stop")
        with contextlib.suppress(FileNotFoundError):
            for line in (self.folder / "cgroups").read_text().splitlines():
                cgroups.remove(Path(line))
        if not keep_logs:
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def running(self) -> Iterator["Cluster"]:
        """Brings the cluster up and puts this thread in its network, then removes the cluster at the end."""
        self.up()
        try:
            with self.network():
                yield self
        finally:
            self.down()

    @contextmanager
    def network(self) -> Iterator[None]:
        """Moves this thread, and what it starts, to where the API server, pods and Services can be reached."""
        if not (hub := self.hub_pid):
            raise LabError("the lab's cluster is not up; start it with `kvpush-lab up`")
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{hub}/ns/net").open() as inside:
            if libc.setns(inside.fileno(), CLONE_NEWNET):
                raise LabError("entering the cluster's network needs root")
            try:
                yield
            finally:
                libc.setns(home.fileno(), CLONE_NEWNET)

    def _start(self, outlive_us: bool) -> None:
        self.folder.mkdir(parents=True, mode=0o700)
        paths.VLLM_CACHE.mkdir(exist_ok=True)
        own = cgroups.cluster_cgroups(f"kvpush-lab-{hashlib.sha256(bytes(self.folder)).hexdigest()[:8]}")
        (self.folder / "cgroups").write_text("".join(f"{cgroup}\n" for cgroup in own))
        for cgroup in own:
            cgroups.create(cgroup)
        images.write_images(self.folder / "images.tar")
        command = ["unshare", "--net", *NAMESPACES, sys.executable, "-m", "kvpush_lab.cluster.hub", str(self.folder)]
        command += [node.name for node in self._nodes]
        env = tool_environment() | {"HOME": str(self.folder), "KVPUSH_LAB_DIR": str(paths.LAB)}
        hub = Daemon(command, self.folder / "hub.log", env, outlive_us)
        (self.folder / "pid").write_text(str(hub.pid))
        wait_until((self.folder / "ready").exists, "the nodes", timeout=240, needs=[hub])
