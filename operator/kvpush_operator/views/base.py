"""What the views of all kinds share."""

from functools import lru_cache
from typing import Self

import msgspec

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_connector.shape import Shape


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

    @property
    def shape(self) -> Shape:
        """That of the engines of a StatefulSet, or of the engine that a pod is part of."""
        annotations = self.metadata.annotations
        return _read_shape(annotations.get(labels.SHAPE_ANNOTATION, ""), annotations.get(labels.RANKS_ANNOTATION, ""))

    def label(self, name: str) -> str:
        return self.metadata.labels.get(name, "")

    def is_owned_by(self, uid: str | None) -> bool:
        return any(owner.uid == uid for owner in self.metadata.owner_references)


@lru_cache(maxsize=256)
def _read_shape(shape: str, ranks: str) -> Shape:
    try:
        return Shape.from_json(shape)
    except ValueError:  # it is not wide
        return Shape(tensor=max(1, int(ranks)) if ranks.isdecimal() else 1)
