"""The view of a node."""

from kvpush_connector.contract import Topology
from kvpush_operator.api import profiles
from kvpush_operator.views.base import Condition, Object, View

OUT_OF_SERVICE_TAINT = "node.kubernetes.io/out-of-service"
SHUTDOWN_TAINT = "node.cloudprovider.kubernetes.io/shutdown"  # the cloud controller's, once the instance has stopped
KARPENTER_FINALIZER = "karpenter.sh/termination"  # which holds the Node until its instance has been terminated


class Taint(View, frozen=True):
    key: str
    effect: str = ""
    value: str = ""


class NodeSpec(View, frozen=True):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class NodeStatus(View, frozen=True):
    conditions: tuple[Condition, ...] = ()


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    @property
    def is_unreachable(self) -> bool:
        """Whether Kubernetes has given up on it: its kubelet is silent, or says that it cannot run pods."""
        return any(each.type == "Ready" and each.status != "True" for each in self.status.conditions)

    @property
    def is_switched_off(self) -> bool:
        """Whether a person or the cloud controller has declared it so, which proves that nothing runs on it."""
        return any(taint.key in (OUT_OF_SERVICE_TAINT, SHUTDOWN_TAINT) for taint in self.spec.taints)

    @property
    def outlives_its_instance(self) -> bool:
        return KARPENTER_FINALIZER in self.metadata.finalizers

    @property
    def topology(self) -> Topology:
        return Topology(
            node=self.name,
            zone=self.label(profiles.ZONE_LABEL) or None,
            zone_id=self.label(profiles.ZONE_ID_LABEL) or None,
            network_layers=tuple(filter(None, map(self.label, profiles.NETWORK_LAYER_LABELS))),
        )
