"""What the views of all kinds share."""

import contextlib
import re
from datetime import datetime
from functools import lru_cache
from typing import Self

import msgspec

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_connector.shape import Shape
from kvpush_operator.api.layout_rules import MOST_GPUS

LONGEST_ANNOTATION = 1000  # of ours. Anyone who may edit an object can write anything there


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
    finalizers: tuple[str, ...] = ()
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
    def awaits_only_finalizers(self) -> bool:
        """Whether its deletion is over, but for someone else's finalizer. That may never be removed."""
        return self.metadata.deletion_grace_period_seconds == 0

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
        return _read_shape(self.annotation(labels.SHAPE_ANNOTATION), self.annotation(labels.RANKS_ANNOTATION))

    def annotation(self, name: str, form: str = ".*") -> str:
        """Returns an empty string for one that is missing, too long, or not of that form."""
        value = self.metadata.annotations.get(name, "")
        return value if len(value) <= LONGEST_ANNOTATION and re.fullmatch(form, value) else ""

    def noted_time(self, name: str) -> str | None:
        try:
            return self.annotation(name) if datetime.fromisoformat(self.annotation(name)).tzinfo else None
        except ValueError:
            return None

    def label(self, name: str) -> str:
        return self.metadata.labels.get(name, "")

    def is_owned_by(self, uid: str | None) -> bool:
        return any(owner.uid == uid for owner in self.metadata.owner_references)


@lru_cache(maxsize=256)
def _read_shape(shape: str, ranks: str) -> Shape:
    with contextlib.suppress(ValueError, RecursionError):  # it is not wide
        wide = Shape.from_json(shape)
        if wide.endpoint_ranks * wide.data <= MOST_GPUS and wide.pod_endpoints <= labels.MOST_POD_ENDPOINTS:
            return wide
    return Shape(tensor=min(max(1, small_number(ranks)), MOST_GPUS))


def small_number(text: str) -> int:
    """Returns 0 for anything but a few digits."""
    return int(text) if text.isdecimal() and len(text) < 10 else 0
