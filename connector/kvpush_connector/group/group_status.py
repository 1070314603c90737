"""What the pods of one engine tell each other, and what follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

QUIET_SECONDS = 4  # after which the engine takes no new requests
LOST_SECONDS = 30  # after which it restarts. That costs a model load, so it must outlast a blip of the network


class Report(msgspec.Struct, frozen=True):
    """One pod's word on itself."""

    pod: str
    uid: str
    address: str
    weights: str = ""  # the fingerprint of those that it is to load
    is_well: bool = False  # each of its API servers passes its health check
    is_stopping: bool = False
    has_drained: bool = False  # it has no API server left
    is_compiling: bool = False  # a kernel, for which the ranks of every pod wait


@dataclass(frozen=True)
class GroupStatus:
    """The latest report of every pod, by place, as one of them knows it."""

    reports: Sequence[Report]
    silences: dict[str, float]  # for how many seconds each pod that this one listens to has said nothing

    @property
    def is_stopping(self) -> bool:
        return any(report.is_stopping for report in self.reports)

    @property
    def has_drained(self) -> bool:
        return all(report.has_drained for report in self.reports)

    @property
    def lost(self) -> str | None:
        """The name of a pod that has been silent for too long."""
        return next((pod for pod, seconds in self.silences.items() if seconds > LOST_SECONDS), None)

    @property
    def problem(self) -> str | None:
        """Why the engine cannot serve."""
        if quiet := [pod for pod, seconds in self.silences.items() if seconds > QUIET_SECONDS]:
            return f"pod {quiet[0]} of its engine is silent"
        if self.is_stopping:
            return "it is shutting down"
        if unwell := [report.pod for report in self.reports if not report.is_well]:
            return f"pod {unwell[0]} of its engine is not ready"
        return None
