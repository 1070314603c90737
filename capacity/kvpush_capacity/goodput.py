"""What a client saw of a request, and whether that was good enough."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Objectives:
    ttft_seconds: float = 2.0
    tpot_seconds: float = 0.04

    def are_met(self, served: "Served") -> bool:
        return served.ttft <= self.ttft_seconds and served.tpot <= self.tpot_seconds

    def __str__(self) -> str:
        return f"a first token within {1e3 * self.ttft_seconds:,.0f} ms and {1e3 * self.tpot_seconds:,.0f} ms a token"

    @property
    def as_spec(self) -> dict[str, int]:
        return {
            "timeToFirstTokenMilliseconds": round(1e3 * self.ttft_seconds),
            "timePerOutputTokenMilliseconds": round(1e3 * self.tpot_seconds),
        }

    @property
    def router_flags(self) -> list[str]:
        return [
            f"--ttft-objective-ms={1e3 * self.ttft_seconds:.0f}",
            f"--tpot-objective-ms={1e3 * self.tpot_seconds:.0f}",
        ]


@dataclass(frozen=True, slots=True)
class Served:
    """What one client saw. A request that failed has infinite times."""

    ttft: float = math.inf
    tpot: float = math.inf  # the mean, and 0 for an answer of one token
    how: str = "failed"  # as X-KVPush-Served says

    @property
    def has_answer(self) -> bool:
        return math.isfinite(self.ttft)
