"""The operator's one cache: every resource, with its children and pods, as last seen.

Objects arrive from the watches, from the replies to our own writes, and from a full list every few minutes. These can
arrive in any order, so all go through one rule: a version is stored only if it is newer than all that is known about
that object. Three things can be known:

- The cache holds a version of it.
- It was deleted. A tombstone keeps the version at which that happened.
- A full list did not have it. So it was gone by that list's version, and every older version is out of date.

A list therefore makes older tombstones needless, and drops them. That is what keeps their number bounded.
"""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import msgspec

from kvpush_common import kinds, labels
from kvpush_common.kinds import Kind, Manifest
from kvpush_common.plan import Plan, config_map_name, read_plan
from kvpush_connector.contract import Role
from kvpush_operator.plan.observed import Observed
from kvpush_operator.views.base import Object
from kvpush_operator.views.events import Event
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import Deployment, InferenceRole, StatefulSet

V = TypeVar("V", bound=Object)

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
    kinds.INFERENCE_ROLE,
)
WATCHED_KINDS = (kinds.INFERENCE, kinds.POD, *CHILD_KINDS)
OPTIONAL_KINDS = (kinds.DISRUPTION_BUDGET, kinds.NETWORK_POLICY, kinds.SERVICE)  # some specs need fewer of these
KEPT_WHOLE = (kinds.INFERENCE, kinds.CONFIG_MAP)
VIEWS: dict[Kind, type[Object]] = {
    kinds.POD: Pod,
    kinds.STATEFUL_SET: StatefulSet,
    kinds.DEPLOYMENT: Deployment,
    kinds.INFERENCE_ROLE: InferenceRole,
}


class Key(NamedTuple):
    """Names one resource."""

    namespace: str
    name: str


Listed = tuple[Key, str | None]  # an object's resource, and its own uid


class Entry(NamedTuple):
    view: Object
    manifest: Manifest  # empty unless its kind is in KEPT_WHOLE, since whole manifests would take most of the memory
    digest: bytes  # of a child's content, by which drift is seen


class Tombstone(NamedTuple):
    """Marks a name whose object was deleted."""

    version: int = 0  # this version and all before it are out of date
    # Set if we deleted the object ourselves. The API server does not say at which version, so it may be a later one.
    uid: str | None = None


class Cache:
    def __init__(self) -> None:
        self._entries: defaultdict[Key, dict[tuple[Kind, str], Entry]] = defaultdict(dict)
        self._tombstones: defaultdict[Kind, dict[tuple[Key, str], Tombstone]] = defaultdict(dict)
        self._listed_at: dict[tuple[Kind, str | None], int] = {}  # by namespace, or None for all
        self._warnings: dict[str, Event] = {}

    def put(self, kind: Kind, manifest: Manifest) -> Key:
        """Stores an object, unless something newer is known of it. Returns the resource that it belongs to."""
        view = VIEWS.get(kind, Object).parse(manifest)
        key = _key(kind, view)
        if self._is_newest(key, kind, view):
            metadata = {field: value for field, value in manifest["metadata"].items() if field != "managedFields"}
            kept = manifest | {"metadata": metadata} if kind in KEPT_WHOLE else {}
            digest = content_digest(manifest) if kind in CHILD_KINDS else b""
            self._entries[key][kind, view.name] = Entry(view, kept, digest)
        return key

    def remove(self, kind: Kind, view: Object, deleted_by_us: bool = False) -> Key:
        """Takes a watch's DELETED event, or an object that we have just deleted. Returns its resource."""
        key = _key(kind, view)
        known = self._tombstones[kind].get((key, view.name), Tombstone())
        tombstone = Tombstone(max(known.version, _version(view)), view.uid if deleted_by_us else known.uid)
        self._tombstones[kind][key, view.name] = tombstone
        held = self.get(key, kind, view.name)
        if held and (_version(held.view) <= tombstone.version or held.view.uid == tombstone.uid):
            self._drop(key, kind, view.name)
        return key

    def put_page(self, kind: Kind, page: list[Manifest]) -> set[Listed]:
        """Stores one page of a full list. Returns what `end_list` must be told of it."""
        return {(self.put(kind, manifest), manifest["metadata"]["uid"]) for manifest in page}

    def end_list(self, kind: Kind, namespace: str | None, present: set[Listed], version: int) -> None:
        """Drops what a full list did not have, which is the only way to learn of a deletion that no watch saw."""
        for key in [key for key in self._entries if namespace in (None, key.namespace)]:
            for view in self.all(key, kind):
                if (key, view.uid) not in present and _version(view) <= version:
                    self._drop(key, kind, view.name)
        self._listed_at[kind, namespace] = max(version, self.listed_at(kind, namespace))
        self._tombstones[kind] = {
            (key, name): tombstone
            for (key, name), tombstone in self._tombstones[kind].items()
            if tombstone.version > version or (key, tombstone.uid) in present or namespace not in (None, key.namespace)
        }

    def listed_at(self, kind: Kind, namespace: str | None) -> int:
        """Returns the version of the newest full list."""
        return self._listed_at.get((kind, namespace), 0)

    def forget(self, kind: Kind, namespace: str | None) -> None:
        """Drops all that is known of one kind. It is needed when versions go backwards, as after a restore of etcd."""
        self.end_list(kind, namespace, set(), sys.maxsize)
        del self._listed_at[kind, namespace]

    def replace_warnings(self, before: Iterable[Event], now: Iterable[Event]) -> list[Key]:
        """Swaps one set of warning Events for the next. Returns the resources for whose objects that is a change."""
        old, new = ({e.involved_object.uid: e for e in sorted(each, key=_age)} for each in (before, now))
        for uid in old.keys() - new.keys():
            self._warnings.pop(uid, None)
        self._warnings.update(new)
        changed = {uid for uid in old.keys() | new.keys() if old.get(uid) != new.get(uid)}
        if not changed:
            return []
        return [key for key, held in self._entries.items() if any(e.view.uid in changed for e in held.values())]

    def get(self, key: Key, kind: Kind, name: str) -> Entry | None:
        return self._entries.get(key, {}).get((kind, name))

    def all(self, key: Key, kind: Kind) -> list[Object]:
        return [entry.view for (held, _), entry in self._entries.get(key, {}).items() if held is kind]

    def pods(self, key: Key) -> list[Pod]:
        """Returns its engines' and its routers'."""
        return [pod for pod in self._views(key, Pod) if pod.role not in (labels.BENCH_ROLE, labels.PREFLIGHT_ROLE)]

    def has_benchmark(self, key: Key) -> bool:
        """Its pod may outlast it, if a mesh has added a sidecar."""
        pods = (pod for pod in self._views(key, Pod) if pod.role == labels.BENCH_ROLE)
        return any(
            it.name == labels.BENCH_ROLE and it.state.running for pod in pods for it in pod.status.container_statuses
        )

    def plan(self, key: Key) -> Plan | None:
        entry = self.get(key, kinds.CONFIG_MAP, config_map_name(key.name))
        return read_plan(entry.manifest) if entry else None

    def resource(self, key: Key) -> Manifest | None:
        """Returns None also for a resource that is being deleted, whose children are then the garbage collector's."""
        entry = self.get(key, kinds.INFERENCE, key.name)
        return entry.manifest if entry and not entry.view.is_terminating else None

    def resources(self) -> list[Key]:
        return [key for key in self._entries if self.resource(key)]

    def observe(self, key: Key, uid: str) -> Observed:
        """Returns what runs for the resource with that uid. An earlier resource of the same name has another uid."""
        stateful_sets = [
            each for each in self._views(key, StatefulSet) if each.is_owned_by(uid) and each.role in tuple(Role)
        ]
        router = next((each for each in self._views(key, Deployment) if each.is_owned_by(uid)), None)
        has_plan = any(each.is_owned_by(uid) for each in self.all(key, kinds.CONFIG_MAP))
        scales = {each.role: each for each in self._views(key, InferenceRole) if each.is_owned_by(uid)}
        plan = self.plan(key) if has_plan else None
        optional = {kind: [each for each in self.all(key, kind) if each.is_owned_by(uid)] for kind in OPTIONAL_KINDS}
        preflights = [
            pod for pod in self._views(key, Pod) if pod.role == labels.PREFLIGHT_ROLE and pod.is_owned_by(uid)
        ]
        return Observed(
            stateful_sets,
            self.pods(key),
            router,
            plan,
            self._warnings,
            scales=scales,
            optional_children=optional,
            preflights=preflights,
        )

    def _views(self, key: Key, view_type: type[V]) -> list[V]:
        return [entry.view for entry in self._entries.get(key, {}).values() if isinstance(entry.view, view_type)]

    def _is_newest(self, key: Key, kind: Kind, view: Object) -> bool:
        version, tombstone = _version(view), self._tombstones[kind].get((key, view.name), Tombstone())
        # An object that we deleted can exist only while a finalizer holds it, and it is then terminating.
        if version <= tombstone.version or (view.uid == tombstone.uid and not view.is_terminating):
            return False
        if held := self.get(key, kind, view.name):
            return version >= _version(held.view)
        return all(version > self.listed_at(kind, scope) for scope in (None, key.namespace))

    def _drop(self, key: Key, kind: Kind, name: str) -> None:
        del self._entries[key][kind, name]
        if not self._entries[key]:
            del self._entries[key]


def content_digest(manifest: Manifest) -> bytes:
    """Hashes what the operator may set in an object. Its status and its version are left out."""
    metadata = [manifest["metadata"].get(field) for field in ("uid", "labels", "annotations", "ownerReferences")]
    content = {field: value for field, value in manifest.items() if field not in ("metadata", "status")}
    return hashlib.sha256(msgspec.json.encode([metadata, content], order="sorted")).digest()


def _key(kind: Kind, view: Object) -> Key:
    return Key(view.metadata.namespace, view.name if kind is kinds.INFERENCE else view.label(labels.INSTANCE))


def _version(view: Object) -> int:
    return int(view.metadata.resource_version)


def _age(event: Event) -> tuple[str, str]:
    return event.seen_at, event.message
