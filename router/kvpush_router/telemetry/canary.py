"""Counts how the requests of each side of a canary end, for the operator to compare."""

import math

from kvpush_common.router_contract import CanaryReport, Moments, Sample
from kvpush_router.telemetry.record import Record, Side

FEWEST_TOKENS = 4  # of an answer whose pace counts
MOST_FAILED_SESSIONS = 100_000


class CanaryMeter:
    def __init__(self) -> None:
        self.report: CanaryReport | None = None
        self._failed: set[int] = set()  # the sessions

    def follow(self, name: str) -> None:
        """Takes the present canary's name, which is empty if there is none."""
        if name != (self.report.name if self.report else ""):
            self.report, self._failed = CanaryReport(name, Sample(), Sample()) if name else None, set()

    def count(self, record: Record, side: Side, first_token_seconds: float | None) -> None:
        """`first_token_seconds` is none for a request that has failed."""
        if not self.report or self.report.name != side.canary:
            return
        sample, tokens, timeline = self.report.new if side.is_new else self.report.old, record.tokens, record.timeline
        sample.requests += 1
        if first_token_seconds is None:
            session = record.origin and record.origin.conversation
            sample.failed_sessions += session not in self._failed
            if session is not None and len(self._failed) < MOST_FAILED_SESSIONS:
                self._failed.add(session)
            return
        cached = record.cache_use.reused + record.cache_use.moved if record.cache_use else 0
        # A first token waits for the new tokens, and each of those takes longer in a longer context.
        _add(sample.ttft, 100 * _size(tokens.prompt) + _size(tokens.prompt - cached), first_token_seconds)
        if tokens.answer >= FEWEST_TOKENS:
            seconds = timeline.ended_at - timeline.began_at - first_token_seconds
            _add(sample.tpot, _size(tokens.prompt), seconds / (tokens.answer - 1))


def _size(tokens: int) -> int:
    """Each class of size is twice the last."""
    return max(tokens, 64).bit_length()


def _add(by_size: dict[int, Moments], size: int, seconds: float) -> None:
    logarithm = math.log(max(seconds, 1e-6))
    by_size.setdefault(size, Moments()).add(Moments(1, logarithm, logarithm**2))
