"""Makes one child match its manifest.

It never overwrites an object that someone else owns. It skips the write when neither the manifest nor the live object
has changed since the last one.
"""

from kvpush_common.kinds import Kind, Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.errors import NameTaken
from kvpush_operator.observe.cache import CHILD_KINDS, Cache, Key, content_digest
from kvpush_operator.views.base import Object

KINDS_BY_NAME = {kind.name: kind for kind in CHILD_KINDS}


class Applier:
    def __init__(self, kube: Kube, cache: Cache) -> None:
        self._kube, self._cache = kube, cache
        # For each child, the digests of what we last applied and of what the API server made of it.
        self._applied: dict[Key, dict[tuple[Kind, str], bytes]] = {}

    async def apply(self, key: Key, manifest: Manifest) -> None:
        kind, name = KINDS_BY_NAME[manifest["kind"]], manifest["metadata"]["name"]
        applied = self._applied.setdefault(key, {})
        live, wanted = self._cache.get(key, kind, name), content_digest(manifest)
        if live and applied.get((kind, name)) == wanted + live.digest:
            return
        result = await (self._update(kind, manifest, live.view) if live else self._create(kind, manifest))
        self._cache.put(kind, result)
        applied[kind, name] = wanted + content_digest(result)

    async def _create(self, kind: Kind, manifest: Manifest) -> Manifest:
        """Creates a child that is not in the cache, unless an object with its name exists after all.

        The apply names a resource version that no object has, so it can only create. That needs no read first, and so
        has no race.
        """
        metadata = manifest["metadata"]
        try:
            return await self._kube.apply(kind, manifest | {"metadata": metadata | {"resourceVersion": "1"}})
        except KubeError as error:
            # An existing object can also fail validation (422), before its version is compared (409).
            if error.status not in (409, 422):
                raise
        live = await self._kube.get(kind, metadata["namespace"], metadata["name"])
        return await (self._update(kind, manifest, Object.parse(live)) if live else self._kube.apply(kind, manifest))

    async def _update(self, kind: Kind, manifest: Manifest, live: Object) -> Manifest:
        metadata = manifest["metadata"]
        if not live.is_owned_by(metadata["ownerReferences"][0]["uid"]):
            raise NameTaken(f"{kind.name} {metadata['name']} exists and does not belong to this resource")
        return await self._kube.apply(kind, manifest | {"metadata": metadata | {"uid": live.uid}})

    async def delete(self, key: Key, kind: Kind, child: Object) -> None:
        await self._kube.delete(kind, key.namespace, child.name, child.uid)
        self._cache.remove(kind, child, deleted_by_us=True)
        self._applied.get(key, {}).pop((kind, child.name), None)

    def forget(self, key: Key) -> None:
        self._applied.pop(key, None)
