"""Makes and keeps each resource's internal key, with which its pods and the operator know each other.

All the keys of a namespace are entries of one Secret with a fixed name. RBAC can name that Secret, so the operator
needs no right to any other. Each resource is one of its owners, and it goes when the last of them does.
"""

import asyncio
import base64
import contextlib
import secrets
import time
from collections import defaultdict

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_connector.internal_key import InternalKey
from kvpush_operator.errors import NameTaken
from kvpush_operator.manifests.internal_key import SECRET_NAME
from kvpush_operator.observe.cache import Key

CHECK_SECONDS = 10  # a reconcile looks at the Secret no more often
KNOWN_SECONDS = 300  # for an operator that stands by, and so reconciles nothing


class InternalKeys:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._known: dict[Key, InternalKey] = {}
        self._read_until: dict[Key, float] = {}
        self._kept_until: dict[tuple[Key, str], float] = {}  # with the resource's uid
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by namespace

    async def find(self, key: Key) -> InternalKey | None:
        """Returns the last key that it knew while the API server is away."""
        if time.monotonic() >= self._read_until.get(key, 0):
            async with self._locks[key.namespace]:
                if time.monotonic() >= self._read_until.get(key, 0):
                    with contextlib.suppress(*TRANSIENT_ERRORS):
                        self._learn(key, await self._kube.get(kinds.SECRET, key.namespace, SECRET_NAME))
                    self._read_until[key] = time.monotonic() + (KNOWN_SECONDS if key in self._known else CHECK_SECONDS)
        return self._known.get(key)

    async def keep(self, key: Key, uid: str, kube: Kube) -> InternalKey:
        """Returns the resource's key, once it is in the Secret. One that has been deleted is put back as it was."""
        if time.monotonic() >= self._kept_until.get((key, uid), 0):
            async with self._locks[key.namespace]:
                live = await kube.get(kinds.SECRET, key.namespace, SECRET_NAME)
                if live and kinds.label(live, labels.MANAGED_BY) != labels.MANAGER:
                    raise NameTaken(f"Secret {SECRET_NAME} exists and does not belong to kvpush")
                owners = live["metadata"].get("ownerReferences", []) if live else []
                if not (self._learn(key, live) and any(each["uid"] == uid for each in owners)):
                    self._learn(key, await self._write(key, uid, live, kube))
            self._kept_until[key, uid] = time.monotonic() + CHECK_SECONDS
        return self._known[key]

    def forget(self, key: Key) -> None:
        self._known.pop(key, None)
        self._read_until.pop(key, None)
        self._kept_until = {each: until for each, until in self._kept_until.items() if each[0] != key}

    def _learn(self, key: Key, secret: Manifest | None) -> bool:
        """Returns whether the Secret has a key for the resource."""
        try:
            self._known[key] = InternalKey(base64.b64decode((secret or {})["data"][key.name]).decode().strip())
        except (KeyError, ValueError):
            return False
        self._read_until[key] = time.monotonic() + KNOWN_SECONDS
        return True

    async def _write(self, key: Key, uid: str, live: Manifest | None, kube: Kube) -> Manifest:
        """Both writes name a resource version, so neither can undo another's. Version 1 can only create."""
        text = self._known[key].text if key in self._known else secrets.token_hex(32)
        entry = {key.name: base64.b64encode(text.encode()).decode()}
        owner = {"apiVersion": kinds.INFERENCE.api_version, "kind": kinds.INFERENCE.name, "name": key.name, "uid": uid}
        if live is None:
            metadata = {"name": SECRET_NAME, "namespace": key.namespace, "resourceVersion": "1"}
            about = {"labels": {labels.MANAGED_BY: labels.MANAGER}, "ownerReferences": [owner]}
            secret = {"apiVersion": "v1", "kind": kinds.SECRET.name, "metadata": metadata | about, "data": entry}
            return await kube.apply(kinds.SECRET, secret)
        others = [each for each in live["metadata"].get("ownerReferences", []) if each["name"] != key.name]
        changes = {"resourceVersion": live["metadata"]["resourceVersion"], "ownerReferences": [*others, owner]}
        return await kube.merge_patch(kinds.SECRET, key.namespace, SECRET_NAME, {"metadata": changes, "data": entry})
