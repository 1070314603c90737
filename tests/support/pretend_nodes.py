"""Node objects for the real scheduler, and the part of a kubelet that reports on pods. Nothing runs on them."""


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
    def __init__(self, kubectl, starts=lambda pod: True, lost_node=None, cannot_pull=None):
        self.kubectl, self.starts, self.lost_node, self.cannot_pull = kubectl, starts, lost_node, cannot_pull

    def step(self):
        """Makes bound pods Ready, and lets deleted ones go."""
        for pod in self.kubectl.items("pods"):
            name = pod["metadata"]["name"]
            if self.lost_node and pod["spec"].get("nodeName") == self.lost_node:
                continue
            if "deletionTimestamp" in pod["metadata"]:
                self.kubectl("delete", "pod", name, "--force", "--ignore-not-found", "--wait=false")
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending" and self.starts(pod):
                self._start(pod)

    def _start(self, pod):
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        if container["image"] != self.cannot_pull:
            self.report(name, {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
        elif "containerStatuses" not in pod["status"]:
            state = {"waiting": {"reason": "ImagePullBackOff"}}
            said = {"name": container["name"], "image": self.cannot_pull, "imageID": "", "state": state}
            self.report(name, {"containerStatuses": [said | {"ready": False, "restartCount": 0}]})

    def report(self, name, status):
        self.kubectl.patch("pod", name, {"status": status}, "--subresource=status")

    def remove_all_pods(self):
        return "deleted" not in self.kubectl("delete", "pods", "--all", "--force", "--wait=false")
