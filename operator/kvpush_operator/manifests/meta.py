"""The names, labels and owner of every child."""

import hashlib

from kvpush_common import labels
from kvpush_common.kinds import INFERENCE, Kind, Manifest
from kvpush_operator.api.resource import Inference

# A StatefulSet's name has 52 characters at most, since a label holds it with a hash. Role and revision take 17.
MAX_PREFIX = 35


def child_name(inference: Inference, *parts: str) -> str:
    return "-".join([name_prefix(inference.name), *parts])


def name_prefix(name: str) -> str:
    """How the names of that resource's children begin."""
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return name if len(name) <= MAX_PREFIX else name[: MAX_PREFIX - len(digest)] + digest


def selector(inference: Inference, role: str) -> dict[str, str]:
    return labels.of_role(inference.name, role)


def selector_of_roles(inference: Inference, roles: list[str]) -> Manifest:
    one_of = {"key": labels.ROLE, "operator": "In", "values": [str(role) for role in roles]}
    return {"matchLabels": {labels.INSTANCE: inference.name}, "matchExpressions": [one_of]}


def child(kind: Kind, inference: Inference, name: str, own_labels: dict[str, str], **body: object) -> Manifest:
    metadata: Manifest = {"name": name, "labels": {labels.MANAGED_BY: labels.MANAGER, **own_labels}}
    if inference.namespace:
        metadata["namespace"] = inference.namespace
    if inference.uid:
        owner = {"apiVersion": INFERENCE.api_version, "kind": INFERENCE.name, "name": inference.name}
        metadata["ownerReferences"] = [owner | {"uid": inference.uid, "controller": True}]
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **body}
