"""When an endpoint was last heard from, and why the fleet may come to doubt it."""

from dataclasses import dataclass
from enum import StrEnum


class Cause(StrEnum):
    """Why a wait on an endpoint ended early."""

    BROKEN = "its connection broke"
    SILENT = "it fell silent or restarted"
    HUNG = "it hung"
    DEAD_CONNECTION = "it is well, but this request's connection fell silent"


@dataclass(slots=True)
class Liveness:
    """Its times are by the responsive clock."""

    heard_at: float  # by a poll, or in an answer
    hung_since: float | None = None
