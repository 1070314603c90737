"""Checks whether the nodes suit the engines once those are placed: their disks, and Spot's short notice."""

from collections.abc import Iterator, Sequence

from kvpush_cli.doctor.findings import Finding, Level
from kvpush_cli.doctor.needs import Needs
from kvpush_common import fit
from kvpush_common.kinds import Manifest, label

DISK = "ephemeral-storage"
SMALL_DISK_GIB = 200  # a vLLM image unpacks to some 30, and the kubelet evicts pods when a tenth is left
SPOT_LABELS = ("eks.amazonaws.com/capacityType", "karpenter.sh/capacity-type")
SPOT_GRACE_SECONDS = 110  # of the notice's 120, since the drain begins a little after it


def disk(needs: Needs, nodes: Sequence[Manifest]) -> Iterator[Finding]:
    """By default each pod keeps its own copy of weights from the hub on its node's disk."""
    model, pods = needs.inference.spec.model, needs.pods.values()
    variables = {each["name"] for pod in pods for each in pod["containers"][0]["env"]}
    sizes = [size // 1000 // 2**30 for node in nodes if (size := fit.allocatable(node)[DISK])]
    if model.scheme != "hf" or not variables.isdisjoint(("HF_HOME", "HF_HUB_CACHE")) or not sizes:
        return
    if all(fit.requests(pod)[DISK] for pod in pods):
        yield Finding("Disk", Level.OK, "engines ask for room for their weights")
    elif min(sizes) < SMALL_DISK_GIB:
        fix = "Give the nodes a larger disk or local NVMe, as examples/eks does, or set model.cacheClaimName."
        yield Finding(
            "Disk", Level.WARNING, f"A node has only {min(sizes)} GiB for images and downloaded weights.", fix
        )
    else:
        advice = f"If the weights of a node's engines could fill that, set each role's resources.requests.{DISK}"
        yield Finding("Disk", Level.OK, f"{min(sizes)} GiB or more on each node. {advice}")


def spot(needs: Needs, nodes: Sequence[Manifest]) -> Iterator[Finding]:
    on_spot = [node for node in nodes if any(label(node, name).lower() == "spot" for name in SPOT_LABELS)]
    grace = max(pod["terminationGracePeriodSeconds"] for pod in needs.pods.values())
    if on_spot and grace > SPOT_GRACE_SECONDS:
        message = (
            f"{fit.names(on_spot)} may be taken back at two minutes' notice, and an engine may need {grace} s to stop."
        )
        yield Finding("Spot", Level.WARNING, message, "Set each role's drainTimeoutSeconds to 90.")
