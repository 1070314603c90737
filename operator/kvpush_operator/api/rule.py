"""One rule that a schema cannot express. `rules` lists them all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rule:
    path: str  # below spec: what `self` is in CEL, and what `holds` is given, as JSON
    message: str
    cel: str
    holds: Callable[[Any], bool]
    field: str = ""  # below the path: where the error is reported
    spares_stored: bool = False  # a release accepted what it refuses, so the operator still runs such a resource

    @property
    def steps(self) -> list[str]:
        return [step for step in self.path.split(".") if step]
