"""Tells a hung engine from one that is in a long step. It does no I/O, and is given the time.

An engine hangs when it has work, and schedules no step for much longer than the steps under way should take. What they
should take is learned from this engine's own earlier steps of about their size, so no model or GPU is assumed.
A step that compiles a kernel is timed from the end of that compile.
"""

import math
from collections import deque
from statistics import median_high

from kvpush_connector.compiling import LONGEST_COMPILE_SECONDS

SHORTEST_HANG_SECONDS = 6
SECONDS_PER_TOKEN = 0.001  # a long cached prefix makes a step far slower than others of its size
SLOWDOWN = 3  # how many times longer than usual a step may take
UNKNOWN_STEP_SECONDS = 30  # the most that a step gets when none as large has been timed
# After a long wait, vLLM's core can miss its worker's signal. It then looks again only after this long.
WAKE_UP_SECONDS = 5
SAMPLES = 5  # of each size. Their median is used, so that one hang does not become the usual


class HangDetector:
    def __init__(self, shortest_hang_seconds: float, now: float, sibling_tokens: int = 0) -> None:
        """A data-parallel step lasts as long as the largest among the siblings, which may have `sibling_tokens`."""
        self._shortest_hang, self._sibling_tokens = shortest_hang_seconds, sibling_tokens
        self._waiting_since = now  # the last step, or the last time that the engine had no work
        self._compiled_at = -math.inf
        # The tokens of the last two steps, and when each was scheduled. With async scheduling both may be under way.
        self._steps = deque([(0, now)] * 2, maxlen=2)
        self._seconds: dict[int, deque[float]] = {}  # by size, which is the number of binary digits in the tokens

    def step_scheduled(self, tokens: int, now: float) -> None:
        self._time_older_step(now)
        self._steps.append((tokens, now))
        self._waiting_since = now

    def work_ended(self, now: float) -> None:
        """Notes that the last request has finished, and with it the steps under way."""
        for _ in self._steps.copy():
            self.step_scheduled(0, now)

    def idle(self, now: float) -> None:
        self._waiting_since = now

    def compiled(self, at: float) -> None:
        """Notes when a compile was last seen. A step that never stops compiling is a hang too, in the end."""
        self._compiled_at = max(self._compiled_at, min(at, self._waiting_since + LONGEST_COMPILE_SECONDS))

    @property
    def excused_until(self) -> float:
        return self._compiled_at

    def waited_seconds(self, now: float) -> float:
        return now - self._waiting_since

    def hung_seconds(self, now: float) -> float | None:
        """For how long the engine has counted as hung, or None if it does not."""
        has_compiled = self._compiled_at > self._waiting_since
        waited = now - (self._compiled_at + WAKE_UP_SECONDS if has_compiled else self._waiting_since)
        if waited <= self._shortest_hang:
            return None
        tokens = max(tokens for tokens, _ in self._steps)
        least = self._shortest_hang + SECONDS_PER_TOKEN * max(tokens, self._sibling_tokens)
        overdue = waited - max(least, self._learned_allowance(tokens.bit_length()))
        return overdue if overdue > 0 else None

    def _time_older_step(self, now: float) -> None:
        """That step has ended by now. It ran in one of the last two waits, so the longer of them bounds its time."""
        (tokens, first_at), (_, second_at) = self._steps
        if tokens and self._compiled_at < first_at:  # a compile says nothing of the usual step
            seconds = max(second_at - first_at, now - second_at)
            self._seconds.setdefault(tokens.bit_length(), deque(maxlen=SAMPLES)).append(seconds)

    def _learned_allowance(self, size: int) -> float:
        """Judges by the smallest timed steps that are as large. If all are smaller, it scales up from the largest."""
        if as_large := [timed for timed in self._seconds if timed >= size]:
            return SLOWDOWN * median_high(self._seconds[min(as_large)])
        if not self._seconds:
            return UNKNOWN_STEP_SECONDS
        largest = max(self._seconds)
        usual = SLOWDOWN * median_high(self._seconds[largest])
        return max(usual, min(UNKNOWN_STEP_SECONDS, usual * 2.0 ** (size - largest)))
