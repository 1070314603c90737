"""Checks each version of a resource once, for the reconcile and for every round."""

from typing import NamedTuple

from kvpush_common.kinds import Manifest
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.observe.cache import Key


class CheckedSpec(NamedTuple):
    uid: str = ""
    version: str = ""  # and not the generation, which can come twice if etcd is restored
    last_valid: Inference | None = None
    problem: str = ""  # why this version is invalid

    @property
    def valid(self) -> Inference | None:
        return None if self.problem else self.last_valid


class Specs:
    def __init__(self) -> None:
        self._checked: dict[Key, CheckedSpec] = {}

    def check(self, key: Key, resource: Manifest) -> CheckedSpec:
        uid, version = resource["metadata"]["uid"], resource["metadata"]["resourceVersion"]
        before = self._checked.get(key, CheckedSpec())
        if (before.uid, before.version) != (uid, version):
            try:
                self._checked[key] = CheckedSpec(uid, version, read_inference(resource, is_stored=True))
            except InvalidResource as error:
                last_valid = before.last_valid if before.uid == uid else None
                self._checked[key] = CheckedSpec(uid, version, last_valid, str(error))
        return self._checked[key]

    def forget(self, key: Key) -> None:
        self._checked.pop(key, None)
