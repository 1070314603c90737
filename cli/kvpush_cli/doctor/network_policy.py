"""The doctor's check of whether the cluster enforces NetworkPolicy. It knows network plugins by their DaemonSets."""

import re
from collections.abc import Iterator

from kvpush_cli.doctor.findings import Facts, Finding, Level
from kvpush_common import kinds
from kvpush_common.kinds import Manifest

CHECK = "NetworkPolicy"
ENFORCERS = re.compile(r"calico-node|canal|cilium|anetd|antrea-agent|azure-npm|kube-network-policies|ovnkube-node")
VPC_CNI, VPC_CNI_FLAG = "aws-node", "--enable-network-policy=true"
AUTO_MODE_LABEL = "eks.amazonaws.com/compute-type"
AT_STAKE = "kvpush's own ports need a key anyway, but any pod can reach those that PyTorch, NCCL and NIXL open."


def enforcement(facts: Facts) -> Iterator[Finding]:
    running = [each for each in facts.all(kinds.DAEMON_SET) if each.get("status", {}).get("desiredNumberScheduled")]
    names = {each["metadata"]["name"] for each in running}
    if enforcer := next((each["metadata"]["name"] for each in running if _enforces(each)), None):
        yield Finding(CHECK, Level.OK, f"Enforced by {enforcer}")
    elif VPC_CNI in names:
        fix = """Give the vpc-cni add-on the configuration {"enableNetworkPolicy": "true"}."""
        yield Finding(CHECK, Level.WARNING, f"Not enforced: the VPC CNI has it turned off. {AT_STAKE}", fix)
    elif any(kinds.label(node, AUTO_MODE_LABEL) == "auto" for node in facts.all(kinds.NODE)):
        fix = 'Check that the ConfigMap kube-system/amazon-vpc-cni has enable-network-policy-controller: "true".'
        yield Finding(CHECK, Level.WARNING, f"EKS Auto Mode enforces it only if asked to. {AT_STAKE}", fix)
    else:
        fix = "Install one, such as Calico or Cilium, unless your cluster has another that enforces it."
        yield Finding(CHECK, Level.WARNING, f"Not enforced by any known network plugin. {AT_STAKE}", fix)


def _enforces(daemon_set: Manifest) -> bool:
    name, containers = daemon_set["metadata"]["name"], daemon_set["spec"]["template"]["spec"]["containers"]
    if name == VPC_CNI:
        return any(VPC_CNI_FLAG in each.get("args", ()) for each in containers)
    return bool(ENFORCERS.fullmatch(name))
