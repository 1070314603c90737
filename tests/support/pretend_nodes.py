"""Node objects for the real scheduler, and the part of a kubelet that reports on pods. Nothing runs on them."""

import json

from kvpush_common import kinds, labels
from kvpush_connector.contract import PREFLIGHT_PASSED

MISTYPED = "--mistyped"  # fails a preflight
IDENTITY = {"engine_id": "", "role": "prefill", "connector": "KVPush", "side_channel_host": ""}
IDENTITY |= {"side_channel_port": 0, "tensor_parallel_size": 1}


def add_nodes(kubectl, nodes):
    for node in nodes:
        room = {"cpu": str(node.cpus), "memory": f"{node.memory_mib}Mi", "pods": "2000", **node.devices}
        room["ephemeral-storage"] = "1000Gi"  # the examples of big models ask for it
        labels = node.labels | {"kubernetes.io/hostname": node.name, "kubernetes.io/arch": "amd64"}
        kubectl.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name, "labels": labels}})
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        kubectl.patch("node", node.name, {"status": status}, "--subresource=status")
        kubectl.patch("node", node.name, {"spec": {"taints": node.taints}})


class PretendKubelet:
    def __init__(self, kubectl, starts=lambda pod: True, lost_node=None, cannot_pull=None, selector=""):
        self.kubectl, self.starts, self.lost_node, self.cannot_pull = kubectl, starts, lost_node, cannot_pull
        self.selector = selector

    def step(self):
        """Makes bound pods Ready, ends each preflight, and lets deleted pods go."""
        for pod in self.kubectl.items("pods", self.selector):
            name = pod["metadata"]["name"]
            if self.lost_node and pod["spec"].get("nodeName") == self.lost_node:
                continue
            if "deletionTimestamp" in pod["metadata"]:
                self._write("DELETE", f"{self._path(name)}?gracePeriodSeconds=0")
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                if kinds.label(pod, labels.PREFLIGHT):
                    self._end_preflight(pod)
                elif self.starts(pod):
                    self._start(pod)

    def _end_preflight(self, pod):
        phase, ended = "Succeeded", {"exitCode": 0, "message": PREFLIGHT_PASSED + json.dumps(IDENTITY)}
        if MISTYPED in pod["spec"]["containers"][0]["args"]:
            phase, ended = "Failed", {"exitCode": 1, "message": f"kvpush: InvalidFlag: unrecognized: {MISTYPED}"}
        state = {"terminated": ended}
        said = {"name": "vllm", "image": "", "imageID": "", "state": state, "ready": False, "restartCount": 0}
        self.report(pod["metadata"]["name"], {"phase": phase, "containerStatuses": [said]})

    def _start(self, pod):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        if container["image"] != self.cannot_pull:
            self.report(name, {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
        elif "containerStatuses" not in pod["status"]:
            state = {"waiting": {"reason": "ImagePullBackOff"}}
            said = {"name": container["name"], "image": self.cannot_pull, "imageID": "", "state": state}
            self.report(name, {"containerStatuses": [said | {"ready": False, "restartCount": 0}]})

    def report(self, name, status):
        self._write("PATCH", f"{self._path(name)}/status", {"status": status})

    def _path(self, name):
        return kinds.POD.path(self.kubectl.namespace, name)

    def _write(self, method, path, body=None):
        assert self.kubectl.status_of(method, path, body) in (200, 404)  # the pod may have gone since it was listed

    def remove_all_pods(self):
        return "deleted" not in self.kubectl("delete", "pods", "--all", "--force", "--wait=false")
