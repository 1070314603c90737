"""Merges a user's pod template into ours, by Kubernetes' merge keys."""

import copy
import json
from typing import Any

from kvpush_common.kinds import Manifest
from kvpush_common.labels import PREFIX
from kvpush_operator.api.pod_template import PodTemplate

MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
# Kubernetes would replace these lists whole, and so silently drop the GPU toleration, the zone rule or IPC_LOCK.
APPENDED = (
    "add",
    "tolerations",
    "preferredDuringSchedulingIgnoredDuringExecution",
    "requiredDuringSchedulingIgnoredDuringExecution",
)
REPLACED_ITEMS = ("env", "volumes")  # each item has one source, so two cannot be blended
PROBE_HANDLERS = {"exec", "grpc", "httpGet", "sleep", "tcpSocket"}  # likewise


def merge_templates(ours: Manifest, *theirs: PodTemplate) -> Manifest:
    merged = ours
    for template in theirs:
        merged = _merge(merged, _with_escalation_if_privileged(_without_our_metadata(template.explicit())), "")
    merged = copy.deepcopy(merged)
    merged["metadata"]["labels"] |= ours["metadata"]["labels"]  # selectors depend on them
    _keep_first_ports_name(merged["spec"]["containers"], ours["spec"]["containers"][0]["ports"][0]["name"])
    return merged


def _without_our_metadata(template: Manifest) -> Manifest:
    """The operator reads an engine's shape and state from its own labels and annotations."""
    for field, names in template.get("metadata", {}).items():
        template["metadata"][field] = {name: value for name, value in names.items() if not name.startswith(PREFIX)}
    return template


def _with_escalation_if_privileged(template: Manifest) -> Manifest:
    """Lifts our `allowPrivilegeEscalation: false` from a container that Kubernetes would refuse with it."""
    spec = template.get("spec", {})
    for container in (*spec.get("initContainers", ()), *spec.get("containers", ())):
        context = container.get("securityContext")
        if isinstance(context, dict) and (context.get("privileged") or "CAP_SYS_ADMIN" in _added_capabilities(context)):
            context.setdefault("allowPrivilegeEscalation", True)
    return template


def _added_capabilities(context: Manifest) -> list[object]:
    match context:
        case {"capabilities": {"add": list(added)}}:
            return added
    return []


def _keep_first_ports_name(containers: list[Manifest], name: str) -> None:
    """Undoes a renaming of the port by which Services find the pod, unless another port has taken that name."""
    lists = (container["ports"] for container in containers if isinstance(container.get("ports"), list))
    ports = [port for each in lists for port in each if isinstance(port, dict)]
    if ports and all(port.get("name") != name for port in ports):
        ports[0]["name"] = name


def merge_list(name: str, ours: list[Manifest], theirs: list[Manifest]) -> list[Manifest]:
    key = MERGE_KEYS[name]
    items = {str(item.get(key)): item for item in ours}
    for item in theirs:
        old = None if name in REPLACED_ITEMS else items.get(str(item.get(key)))
        items[str(item.get(key))] = _merge(old, item, "")
    return list(items.values())


def _merge(ours: Any, theirs: Any, name: str) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if chosen := PROBE_HANDLERS & theirs.keys():
            ours = {field: value for field, value in ours.items() if field not in PROBE_HANDLERS - chosen}
        return ours | {field: _merge(ours.get(field), value, field) for field, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list):
        if name in MERGE_KEYS and all(isinstance(item, dict) for item in (*ours, *theirs)):
            return merge_list(name, ours, theirs)
        if name in APPENDED:
            known = {json.dumps(item, sort_keys=True) for item in ours}
            return ours + [item for item in theirs if json.dumps(item, sort_keys=True) not in known]
    return theirs
