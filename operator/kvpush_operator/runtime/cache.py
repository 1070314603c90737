"""The resources and their children, as last seen. It holds only objects with our label."""

from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from kvpush_common import kinds, labels
from kvpush_common.kinds import Kind, Manifest
from kvpush_common.plan import read_plan
from kvpush_operator.manifests.meta import is_owned_by
from kvpush_operator.planning.observed import Observed, WarningEvent, label

CHILD_KINDS = (
    kinds.STATEFUL_SET,
    kinds.SERVICE,
    kinds.SERVICE_ACCOUNT,
    kinds.ROLE,
    kinds.ROLE_BINDING,
    kinds.DEPLOYMENT,
    kinds.CONFIG_MAP,
    kinds.DISRUPTION_BUDGET,
    kinds.NETWORK_POLICY,
)
WATCHED_KINDS = (kinds.INFERENCE, kinds.POD, *CHILD_KINDS)


class Key(NamedTuple):
    """Names one resource."""

    namespace: str
    name: str


class Cache:
    def __init__(self) -> None:
        self._objects: defaultdict[Key, dict[tuple[Kind, str], Manifest]] = defaultdict(dict)
        self.warnings: dict[str, WarningEvent] = {}

    def put(self, kind: Kind, manifest: Manifest) -> Key:
        """Takes watch events and the replies to our own writes alike, and never goes back in time."""
        key, name = _key(kind, manifest), manifest["metadata"]["name"]
        held = self.get(key, kind, name)
        if held is None or _version(manifest) >= _version(held):
            metadata = {field: value for field, value in manifest["metadata"].items() if field != "managedFields"}
            kept = manifest | {"metadata": metadata}
            if kind is kinds.POD:  # most of a pod is its spec, of which one field matters
                kept["spec"] = {"nodeName": manifest["spec"].get("nodeName")}
            self._objects[key][kind, name] = kept
        return key

    def remove(self, kind: Kind, manifest: Manifest) -> Key:
        key, name = _key(kind, manifest), manifest["metadata"]["name"]
        held = self.get(key, kind, name)
        if held and _version(held) <= _version(manifest):
            del self._objects[key][kind, name]
            if not self._objects[key]:
                del self._objects[key]
        return key

    def replace(self, kind: Kind, namespace: str | None, listed: list[Manifest], version: str) -> None:
        """Takes a full list. That is the only way to learn of a deletion that no watch saw."""
        present = {manifest["metadata"]["uid"] for manifest in listed}
        for key in [key for key in self._objects if namespace in (None, key.namespace)]:
            for held in self.all(key, kind):
                if held["metadata"]["uid"] not in present and _version(held) <= int(version):
                    self.remove(kind, held)
        for manifest in listed:
            self.put(kind, manifest)

    def get(self, key: Key, kind: Kind, name: str) -> Manifest | None:
        return self._objects.get(key, {}).get((kind, name))

    def all(self, key: Key, kind: Kind) -> list[Manifest]:
        return [manifest for (held, _), manifest in self._objects.get(key, {}).items() if held is kind]

    def resource(self, key: Key) -> Manifest | None:
        """None also for one that is being deleted: its children are then the garbage collector's."""
        resource = self.get(key, kinds.INFERENCE, key.name)
        return resource if resource and "deletionTimestamp" not in resource["metadata"] else None

    def resources(self) -> list[Key]:
        return [key for key in self._objects if self.resource(key)]

    def holding(self, uids: Set[str]) -> list[Key]:
        """The resources that those objects belong to."""
        return [key for key, held in self._objects.items() if any(m["metadata"]["uid"] in uids for m in held.values())]

    def observe(self, key: Key, uid: str) -> Observed:
        def owned(kind: Kind) -> list[Manifest]:
            return [manifest for manifest in self.all(key, kind) if is_owned_by(manifest, uid)]

        router, config_map = (next(iter(owned(kind)), None) for kind in (kinds.DEPLOYMENT, kinds.CONFIG_MAP))
        return Observed(
            owned(kinds.STATEFUL_SET), self.all(key, kinds.POD), router, read_plan(config_map), self.warnings
        )


def _key(kind: Kind, manifest: Manifest) -> Key:
    metadata = manifest["metadata"]
    return Key(metadata["namespace"], metadata["name"] if kind is kinds.INFERENCE else label(manifest, labels.INSTANCE))


def _version(manifest: Manifest) -> int:
    return int(manifest["metadata"]["resourceVersion"])
