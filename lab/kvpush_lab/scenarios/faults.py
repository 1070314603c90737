"""Things to do to a pod or a node of the lab's cluster. Network faults are made inside the lab's own namespaces."""

import contextlib
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvpush_lab.cluster import layout
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.debian import tool_environment
from kvpush_lab.processes import Word, process_status, run


@dataclass(frozen=True)
class Pod:
    name: str
    address: str
    container_id: str

    @staticmethod
    def find(kubectl: Kubectl, name: str) -> "Pod":
        status = kubectl.get("pod", name)["status"]
        return Pod(name, status["podIP"], status["containerStatuses"][0]["containerID"].rpartition("/")[2])

    def is_replaced(self, kubectl: Kubectl) -> bool:
        """Whether a new container runs under this pod's name."""
        try:
            return Pod.find(kubectl, self.name).container_id != self.container_id
        except (LabError, KeyError):  # its successor has no container yet
            return False

    def processes(self) -> list[int]:
        """Lists the processes in this container's cgroup."""
        found = []
        for cgroups in Path("/proc").glob("[0-9]*/cgroup"):
            with contextlib.suppress(OSError):
                if self.container_id in cgroups.read_text():
                    found.append(int(cgroups.parent.name))
        if not found:
            raise LabError(f"{self.name} has no process")
        return sorted(found)

    def server(self) -> int:
        """The container's first process, which is the launcher."""
        return next(each for each in self.processes() if process_status(each, "NSpid").split()[-1] == "1")

    def path(self, inside: str) -> Path:
        """Returns the path by which the lab reaches one of the container's."""
        return Path(f"/proc/{self.server()}/root{inside}")

    def signal(self, number: int, only: list[int] | None = None) -> None:
        for process in only or self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)

    @contextmanager
    def frozen(self, only: list[int] | None = None) -> Iterator[None]:
        self.signal(signal.SIGSTOP, only)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT, only)

    @contextmanager
    def cut_off(self, peer: "Pod | None" = None) -> Iterator[None]:
        """Silently drops all its traffic with one peer, or with everyone."""
        incoming, outgoing = (["-s", peer.address], ["-d", peer.address]) if peer else ([], [])
        with self._network() as enter:
            try:
                run(*enter, "iptables", "-A", "INPUT", "-i", "eth0", *incoming, "-j", "DROP", env=tool_environment())
                run(*enter, "iptables", "-A", "OUTPUT", "-o", "eth0", *outgoing, "-j", "DROP", env=tool_environment())
                yield
            finally:
                run(*enter, "iptables", "--flush", env=tool_environment())

    @contextmanager
    def slowed(self, peer: "Pod", megabits: int) -> Iterator[None]:
        """Limits what it sends to one peer."""
        commands = [
            "qdisc add dev eth0 root handle 1: htb",
            f"class add dev eth0 parent 1: classid 1:1 htb rate {megabits}mbit quantum 60000 burst 256k cburst 256k",
            f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {peer.address} flowid 1:1",
        ]
        with self._network() as enter:
            run(*enter, "tc", "-batch", "-", env=tool_environment(), stdin="\n".join(commands))
            try:
                yield
            finally:
                run(*enter, "tc", "qdisc", "del", "dev", "eth0", "root", env=tool_environment())

    @contextmanager
    def _network(self) -> Iterator[list[Word]]:
        """Opens the pod's network namespace, and holds it so that a fault can be undone after the container dies."""
        with Path(f"/proc/{self.processes()[0]}/ns/net").open() as namespace:
            yield ["nsenter", f"--net=/proc/{os.getpid()}/fd/{namespace.fileno()}"]


def kubelet_of(kubectl: Kubectl, pod: Pod) -> int:
    """Returns the process id of the kubelet that runs a pod."""
    return _kubelet_at(kubectl, kubectl.get("pod", pod.name)["status"]["hostIP"])


def _kubelet_at(kubectl: Kubectl, node_address: str) -> int:
    return _process_with("kubelet", f"--kubeconfig={kubectl.kubeconfig}", f"--node-ip={node_address}")


@contextmanager
def unplugged(node: layout.Node) -> Iterator[None]:
    """Takes down the node's cable. Its pods run on, and nobody can reach them. Call it in the cluster's network."""
    run("ip", "link", "set", node.hub_port, "down", env=tool_environment())
    try:
        yield
    finally:
        run("ip", "link", "set", node.hub_port, "up", env=tool_environment())


@contextmanager
def kubelet_cut_off(kubectl: Kubectl, node: layout.Node) -> Iterator[None]:
    """Drops what the node's kubelet sends to the API server. Its pods and its kube-proxy are not affected."""
    iptables = ["nsenter", f"--net=/proc/{_kubelet_at(kubectl, node.address)}/ns/net", "iptables"]
    rule = ["OUTPUT", "-d", layout.HUB_ADDRESS, "-m", "owner", "--gid-owner", str(layout.KUBELET_GROUP), "-j", "DROP"]
    run(*iptables, "--wait", "--insert", *rule, env=tool_environment())
    try:
        yield
    finally:
        run(*iptables, "--wait", "--delete", *rule, env=tool_environment())


@contextmanager
def kept_dead(pod: Pod, kubelet: int) -> Iterator[None]:
    """Kills a pod's container, and pauses its node's kubelet so that it is not restarted yet.

    A starting vLLM takes a whole core. Real engines have cores of their own, but the lab's share the machine's, so the
    restart would slow down whatever is being timed. Keep this under 40 s, or the node is marked as not ready.
    """
    os.kill(kubelet, signal.SIGSTOP)
    try:
        pod.signal(signal.SIGKILL)
        yield
    finally:
        os.kill(kubelet, signal.SIGCONT)


def _process_with(*arguments: str) -> int:
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if set(map(os.fsencode, arguments)) <= set(command.read_bytes().split(b"\0")):
                return int(command.parent.name)
    raise LabError(f"no process has the arguments {' '.join(arguments)}")
