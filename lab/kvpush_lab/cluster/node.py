"""The first process of one node. It sets up the node's namespaces, then runs containerd, kubelet and kube-proxy."""

import json
import os
import socket
import sys
from pathlib import Path

from kvpush_lab.cluster import cgroups, images, layout
from kvpush_lab.cluster.control_plane import CA_FILE, KUBECONFIG
from kvpush_lab.cluster.efa_plugin import serve_efas
from kvpush_lab.cluster.layout import Node
from kvpush_lab.fetch.debian import CNI_PLUGINS
from kvpush_lab.processes import Daemon, run, supervise, wait_until

# kubelet would write these for the whole machine. It is shown private files that already hold what it wants.
MACHINE_WIDE_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def main(cluster: Path, node: Node) -> None:
    folder = cluster / node.name
    socket.sethostname(node.name)
    cgroups.enter([Path(line) / node.name for line in (cluster / "cgroups").read_text().splitlines()])
    cgroups.mount_sys()
    _mount_private_state(folder)
    _pretend_size(folder, node)
    run("mount", "--make-rshared", "/")
    _connect(node)

    containerd = Daemon(["containerd", "--config", _containerd_config(folder, node)], folder / "containerd.log")
    wait_until(Path("/run/containerd/containerd.sock").exists, "containerd", needs=[containerd])
    run("ctr", "--namespace", "k8s.io", "images", "import", cluster / "images.tar")
    kubeconfig = f"--kubeconfig={cluster / KUBECONFIG}"
    kubelet = ["kubelet", kubeconfig, f"--config={_kubelet_config(cluster, node)}", f"--node-ip={node.address}"]
    kubelet = ["setpriv", f"--regid={layout.KUBELET_GROUP}", "--keep-groups", *kubelet]
    proxy = ["kube-proxy", kubeconfig, f"--cluster-cidr={layout.POD_NETWORK}", "--oom-score-adj=0"]
    # Zero leaves the machine-wide connection tracking settings alone.
    proxy += [f"--conntrack-{name}=0" for name in ("max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait")]
    daemons = [containerd, Daemon(kubelet, folder / "kubelet.log"), Daemon(proxy, folder / "kube-proxy.log")]
    _plugin = serve_efas(node.efas) if node.efas else None
    supervise(daemons)


def _cover(target: str, source: Path) -> None:
    run("mount", "--bind", source, target)


def _mount_private_state(folder: Path) -> None:
    for name in ("lib", "log"):
        (folder / name).mkdir(parents=True)
        _cover(f"/var/{name}", folder / name)
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    _cover("/dev/kmsg", Path(os.devnull))
    for name, value in MACHINE_WIDE_SYSCTLS.items():
        _cover(f"/proc/sys/{name}", _write(folder / "sysctl" / name, f"{value}\n"))


def _pretend_size(folder: Path, node: Node) -> None:
    """Fakes the files from which kubelet counts CPUs and memory. Pods get fresh ones, and see the real machine."""
    memory = [line for line in Path("/proc/meminfo").read_text().splitlines() if not line.startswith("MemTotal")]
    _cover("/proc/meminfo", _write(folder / "meminfo", "\n".join([f"MemTotal: {node.memory_mib * 1024} kB", *memory])))
    for cpu in range(node.cpus):
        (folder / "system" / "cpu" / f"cpu{cpu}").mkdir(parents=True)
    _write(folder / "system" / "cpu" / "online", f"0-{node.cpus - 1}\n")
    _cover("/sys/devices/system", folder / "system")


def _connect(node: Node) -> None:
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{node.address}/24", "dev", "eth0")
    run("ip", "link", "set", "eth0", "up")
    run("ip", "route", "add", "default", "via", layout.HUB_ADDRESS)
    for other in layout.ALL_NODES:
        if other != node:
            run("ip", "route", "add", other.pod_network, "via", other.address)
    for name in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):  # both belong to this network namespace
        Path("/proc/sys/net", name).write_text("1")


def _containerd_config(folder: Path, node: Node) -> Path:
    bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True}
    addresses = {"ipam": {"type": "host-local", "subnet": node.pod_network}}
    network = {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge | addresses]}
    _write(folder / "cni" / "lab.conflist", json.dumps(network))
    base = json.loads(run("ctr", "oci", "spec"))
    base["mounts"] += images.shared_mounts()
    del base["process"]["rlimits"]

    def quoted(value: object) -> str:
        return json.dumps(str(value))

    config = f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = {quoted(images.PAUSE)}
        restrict_oom_score_adj = true
        disable_apparmor = true
        [plugins."io.containerd.grpc.v1.cri".cni]
        bin_dir = {quoted(CNI_PLUGINS)}
        conf_dir = {quoted(folder / "cni")}
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
        runtime_type = "io.containerd.runc.v2"
        base_runtime_spec = {quoted(_write(folder / "base-spec.json", json.dumps(base)))}
    """
    return _write(folder / "containerd.toml", config)


def _kubelet_config(cluster: Path, node: Node) -> Path:
    signals = ("memory.available", "nodefs.available", "nodefs.inodesFree", "imagefs.available")
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": node.address,
        "authentication": {"x509": {"clientCAFile": str(cluster / CA_FILE)}},
        "registerWithTaints": node.taints,
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "evictionHard": dict.fromkeys(signals, "0%"),
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": False,
        "clusterDNS": [layout.HUB_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": str(cluster / node.name / "volume-plugins"),
        "syncFrequency": "5s",
        "nodeStatusUpdateFrequency": "2s",
    }
    return _write(cluster / node.name / "kubelet.json", json.dumps(config))


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


if __name__ == "__main__":
    main(Path(sys.argv[1]), next(node for node in layout.ALL_NODES if node.name == sys.argv[2]))
