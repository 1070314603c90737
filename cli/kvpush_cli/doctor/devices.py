"""The checks on GPUs and EFAs, and on the device plugins that offer them."""

import json
import re
from collections.abc import Iterator, Sequence

from kvpush_cli.doctor.findings import Facts, Finding, Level
from kvpush_common import fit, kinds, node_rules
from kvpush_common.kinds import Manifest, label
from kvpush_operator.api.profiles import EFA_RESOURCE, GPU_RESOURCE, Profile

GPU_TAINT = {"key": GPU_RESOURCE, "value": "true", "effect": "NoSchedule"}
GPU_LABEL = "nvidia.com/gpu.present"
MOFED_ON_BY_DEFAULT = re.compile(r":v0\.19\.[012]\b")  # in the tag of NVIDIA's plugin
INSTALL_NVIDIA = "Install the chart nvidia-device-plugin, with --set mofedEnabled=false."
INSTALL_EFA = "Install the chart aws-efa-k8s-device-plugin, with a toleration for the nodes' taints."


def on_nodes(facts: Facts, nodes: Sequence[Manifest], profile: Profile) -> Iterator[Finding]:
    if profile.has_gpus:
        yield _gpus(facts, nodes)
    if profile.efas:
        yield _efas(facts, nodes, profile.efas)
        yield from _mofed(facts)
        if unaligned := [node for node in nodes if _is_bottlerocket(node)]:
            message = f"Bottlerocket, as in Auto Mode, may give a pod EFAs far from its GPUs: {fit.names(unaligned)}."
            yield Finding("AMI", Level.WARNING, message, "Use the AL2023 NVIDIA AMI, or whole-node engines.")


def plugins_for_future_nodes(facts: Facts) -> Iterator[Finding]:
    """Checks that a new node would offer its devices. It is for clusters with no such node yet, as under Karpenter."""
    if not _plugins(facts, "nvidia"):
        yield Finding("GPUs", Level.WARNING, "No NVIDIA device plugin was found.", INSTALL_NVIDIA)
    if fix := _plugin_fix(_plugins(facts, "efa"), [GPU_TAINT], INSTALL_EFA):
        yield Finding("EFAs", Level.WARNING, "A new GPU node may offer none.", fix)
    yield from _mofed(facts)


def _gpus(facts: Facts, nodes: Sequence[Manifest]) -> Finding:
    if lacking := [node for node in nodes if not fit.allocatable(node)[GPU_RESOURCE]]:
        fix = _plugin_fix(_plugins(facts, "nvidia"), _taints(lacking), INSTALL_NVIDIA)
        if not all(label(node, GPU_LABEL) for node in lacking):
            fix += f" NVIDIA's chart runs on nodes labelled {GPU_LABEL}=true, which EKS sets only from 1.35."
        return _lack("GPUs", GPU_RESOURCE, lacking, nodes, fix.strip() or "Read the plugin's log on that node.")
    return Finding("GPUs", Level.OK, f"{fit.total(nodes, GPU_RESOURCE)} in all")


def _efas(facts: Facts, nodes: Sequence[Manifest], per_gpu: int) -> Finding:
    if lacking := [node for node in nodes if not fit.allocatable(node)[EFA_RESOURCE]]:
        otherwise = "The plugin may run there, so they probably have no EFA interface. Launch them with EFA enabled."
        fix = _plugin_fix(_plugins(facts, "efa"), _taints(lacking), INSTALL_EFA) or otherwise
        return _lack("EFAs", EFA_RESOURCE, lacking, nodes, fix)
    if short := [n for n in nodes if fit.allocatable(n)[EFA_RESOURCE] < per_gpu * fit.allocatable(n)[GPU_RESOURCE]]:
        fix = "A node has only the interfaces that it was launched with. Launch it again with all of them."
        return Finding("EFAs", Level.WARNING, f"Fewer than {per_gpu} for each GPU on {fit.names(short)}.", fix)
    return Finding("EFAs", Level.OK, f"{fit.total(nodes, EFA_RESOURCE)} in all")


def _lack(check: str, resource: str, lacking: Sequence[Manifest], nodes: Sequence[Manifest], fix: str) -> Finding:
    """Reports nodes that lack a device. If only some do, they may be booting, and the rest may have room."""
    level = Level.ERROR if len(lacking) == len(nodes) else Level.WARNING
    return Finding(check, level, f"No {resource} on {fit.names(lacking)}.", fix)


def _mofed(facts: Facts) -> Iterator[Finding]:
    for plugin in _plugins(facts, "nvidia"):
        container = _pod(plugin)["containers"][0]
        settings = [f"{each['name']}={each.get('value')}" for each in container.get("env", ())]
        is_off = {"MOFED_ENABLED=false", "--mofed-enabled=false"} & {*settings, *container.get("args", ())}
        if MOFED_ON_BY_DEFAULT.search(container["image"]) and not is_off:
            message = f"{plugin['metadata']['name']} has MOFED on by default, and so gives every EFA to every GPU pod."
            by_hand = f"kubectl set env {_address(plugin)} MOFED_ENABLED=false"
            fix = "Upgrade its chart with --set mofedEnabled=false." if _is_from_a_chart(plugin) else by_hand
            yield Finding("MOFED", Level.WARNING, message, fix)


def _plugin_fix(plugins: Sequence[Manifest], taints: Sequence[Manifest], install: str) -> str:
    """Says how to get the device plugin onto nodes with these taints. Empty if one can run there already."""
    if not plugins:
        return install
    for taint in taints:
        if not any(node_rules.tolerates(_pod(plugin), taint) for plugin in plugins):
            plugin, key = plugins[0], taint["key"]
            tolerations = [*_pod(plugin).get("tolerations", ()), {"key": key, "operator": "Exists"}]
            patch = json.dumps({"spec": {"template": {"spec": {"tolerations": tolerations}}}}, separators=(",", ":"))
            in_chart = f"Upgrade its chart with --set 'tolerations[0].key={key},tolerations[0].operator=Exists'."
            fix = in_chart if _is_from_a_chart(plugin) else f"kubectl patch {_address(plugin)} -p '{patch}'"
            return f"{plugin['metadata']['name']} does not tolerate the taint {key}. {fix}"
    return ""


def _plugins(facts: Facts, maker: str) -> list[Manifest]:
    """Finds the device plugins. NVIDIA's DaemonSet for MPS is left out, since it offers no device."""
    words = ((each, set(each["metadata"]["name"].split("-"))) for each in facts.all(kinds.DAEMON_SET))
    return [each for each, name in words if {maker, "plugin"} <= name and "mps" not in name]


def _taints(nodes: Sequence[Manifest]) -> list[Manifest]:
    """Returns a node's taints, without Kubernetes' own, which come and go as it boots."""
    return [
        taint
        for node in nodes
        for taint in node_rules.taints(node)
        if not taint["key"].startswith("node.kubernetes.io/")
    ]


def _is_bottlerocket(node: Manifest) -> bool:
    return "Bottlerocket" in node.get("status", {}).get("nodeInfo", {}).get("osImage", "")


def _is_from_a_chart(plugin: Manifest) -> bool:
    return label(plugin, "app.kubernetes.io/managed-by") == "Helm"


def _pod(plugin: Manifest) -> Manifest:
    pod: Manifest = plugin["spec"]["template"]["spec"]
    return pod


def _address(plugin: Manifest) -> str:
    return "-n {namespace} daemonset/{name}".format(**plugin["metadata"])
