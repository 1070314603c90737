"""Views of the pods and nodes of engines that have several pods."""

from kvpush_common import labels
from kvpush_connector.shape import Shape
from kvpush_operator.api.profiles import EFA_RESOURCE, GPU_RESOURCE, NETWORK_LAYER_LABELS, ZONE_LABEL
from kvpush_operator.views.nodes import Node
from kvpush_operator.views.pods import Pod

LONG_AGO, NOW = "2026-01-01T00:00:00Z", "2026-01-01T01:00:00Z"
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
NO_ROOM = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}
NO_ROOM["conditions"][0] |= {"message": f"3 Insufficient {GPU_RESOURCE}.", "lastTransitionTime": LONG_AGO}


def metadata(name, shape, role="decode", revision="r", **more):
    own = {"labels": {labels.ROLE: role, labels.REVISION: revision, labels.PAIRING_KEY: revision[0]}}
    own["annotations"] = {labels.SHAPE_ANNOTATION: shape.to_json()}
    return own | {"name": name, "uid": name, "creationTimestamp": LONG_AGO, **more}


def pod(name, pods=2, node=None, status=None, gated=False, efas=16, selector=None, shape=None, **more):
    """With no node and no gate, it has long been waiting for room."""
    limits = {GPU_RESOURCE: "8", EFA_RESOURCE: str(efas)}
    spec = {"nodeName": node, "nodeSelector": selector or {}, "containers": [{"resources": {"limits": limits}}]}
    spec["schedulingGates"] = [{"name": labels.GATE}] * gated
    status = status or ({} if node or gated else NO_ROOM)
    shape = shape or Shape(data=8 * pods, pods=pods)
    return Pod.parse({"metadata": metadata(name, shape, **more), "spec": spec, "status": status})


def nodes(*names):
    """A node's zone is the first letter of its name."""

    def node(name):
        own = {ZONE_LABEL: name[0], "pool": name[0], NETWORK_LAYER_LABELS[0]: f"leaf-{name}"}
        return Node.parse({"metadata": {"name": name, "labels": own}})

    return {name: node(name) for name in names}
