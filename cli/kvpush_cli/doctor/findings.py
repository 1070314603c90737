"""The doctor's input and output: the facts about a cluster, and a finding."""

from dataclasses import dataclass, field
from enum import StrEnum

from kvpush_common.kinds import Kind, Manifest


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str
    fix: str = ""


class Unreadable(Exception):
    """The user may not read what a check needs."""


@dataclass
class Facts:
    version: Manifest
    lists: dict[Kind, list[Manifest] | Unreadable] = field(default_factory=dict)
    objects: dict[tuple[Kind, str | None, str], Manifest | Unreadable | None] = field(default_factory=dict)

    def all(self, kind: Kind) -> list[Manifest]:
        if isinstance(found := self.lists[kind], Unreadable):
            raise found
        return found

    def one(self, kind: Kind, namespace: str | None, name: str) -> Manifest | None:
        if isinstance(found := self.objects[kind, namespace, name], Unreadable):
            raise found
        return found
