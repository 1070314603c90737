"""What the views of all kinds share."""

from typing import Self

import msgspec

from kvpush_common import labels
from kvpush_common.kinds import Manifest


class View(msgspec.Struct, frozen=True, rename="camel"):
    @classmethod
    def parse(cls, manifest: Manifest) -> Self:
        return msgspec.convert(manifest, cls)


class OwnerReference(View, frozen=True):
    uid: str


class Metadata(View, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    generation: int = 0
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[OwnerReference, ...] = ()


class Condition(View, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class Object(View, frozen=True):
    """Any object, seen through its metadata alone."""

    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def is_terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def role(self) -> str:
        return self.label(labels.ROLE)

    @property
    def revision(self) -> str:
        return self.label(labels.REVISION)

    @property
    def pairing_key(self) -> str:
        return self.label(labels.PAIRING_KEY)

    def label(self, name: str) -> str:
        return self.metadata.labels.get(name, "")

    def is_owned_by(self, uid: str | None) -> bool:
        return any(owner.uid == uid for owner in self.metadata.owner_references)
