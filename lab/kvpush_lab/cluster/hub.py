"""The first process of the cluster's namespaces: the switch between the nodes, the control plane and DNS."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kvpush_lab.cluster import layout
from kvpush_lab.cluster.control_plane import control_plane
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.cluster.layout import HUB_ADDRESS, Node
from kvpush_lab.processes import Daemon, run, supervise, wait_until
from kvpush_operator.api.profiles import GPU_RESOURCE

NAMESPACES = ["--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]


def main(cluster: Path, nodes: Sequence[Node]) -> None:
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "type", "bridge")
    run("ip", "address", "add", f"{HUB_ADDRESS}/24", "dev", "switch")
    run("ip", "link", "set", "switch", "up")
    # Commands that run in the hub reach Services through the first node's kube-proxy.
    run("ip", "route", "add", layout.SERVICE_NETWORK, "via", layout.NODES[0].address)

    # Pods see the code read-only, so they would each compile it anew.
    run(sys.executable, "-c", "import kvpush_cli.main, kvpush_cli.router, kvpush_operator.runtime.main")
    with control_plane(cluster, HUB_ADDRESS) as kubectl:
        daemons = [_start_dns(cluster, kubectl.kubeconfig), *(_start_node(cluster, node) for node in nodes)]
        for node in nodes:
            wait_until(partial(kubectl.get, "node", node.name), f"{node.name} to register", needs=daemons, interval=0.3)
            kubectl.patch("node", node.name, {"metadata": {"labels": node.labels}})
            if node.gpus:  # which are only a number, for the scheduler
                capacity = {GPU_RESOURCE: str(node.gpus)}
                kubectl.patch("node", node.name, {"status": {"capacity": capacity}}, "--subresource=status")
        for node in nodes:
            wait_until(partial(_offers_devices, kubectl, node), f"{node.name}'s devices", needs=daemons, interval=0.3)
        kubectl("wait", "--for=condition=Ready", "node", "--all", "--timeout=90s")
        (cluster / "ready").touch()
        supervise(daemons)


def _offers_devices(kubectl: Kubectl, node: Node) -> bool:
    return bool(node.devices.items() <= kubectl.get("node", node.name)["status"]["allocatable"].items())


def _start_dns(cluster: Path, kubeconfig: Path) -> Daemon:
    zone = f'kubernetes cluster.local in-addr.arpa {{\n kubeconfig "{kubeconfig}" lab\n ttl 1\n }}'
    (cluster / "Corefile").write_text(f".:53 {{\n bind {HUB_ADDRESS}\n errors\n {zone}\n}}\n")
    return Daemon(["coredns", "-conf", cluster / "Corefile"], cluster / "coredns.log")


def _start_node(cluster: Path, node: Node) -> Daemon:
    run("ip", "netns", "add", node.name)
    run("ip", "link", "add", node.hub_port, "type", "veth", "peer", "name", "eth0", "netns", node.name)
    run("ip", "link", "set", node.hub_port, "master", "switch", "up")
    run("ip", "route", "add", node.pod_network, "via", node.address)
    enter = ["nsenter", f"--net=/run/netns/{node.name}", "unshare", *NAMESPACES]
    program = [sys.executable, "-m", "kvpush_lab.cluster.node", str(cluster), node.name]
    return Daemon([*enter, *program], cluster / f"{node.name}.log")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [node for node in layout.ALL_NODES if node.name in sys.argv[2:]])
