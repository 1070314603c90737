"""Learns how long an endpoint's steps take, from its latest ones, so that nobody has to profile it. It does no I/O.

A step is taken to last a fixed time, plus a time for each token. Steps with next to no prompt in them give the first,
and steps with much of one give the second. The fixed time follows the present batch, whose KV each step has to read.
"""

from collections import deque
from collections.abc import Iterable
from statistics import fmean

LIGHT_TOKENS, HEAVY_TOKENS = 16, 256  # of prompts, in one step
SAMPLES = 32  # of each kind
STEPS_FOR_LEAST = 64  # whose mean may be the quickest so far. A step that follows a late one seems too quick
STEPS_UNDER_WAY = 64  # more than the deepest pipeline has


class Pace:
    def __init__(self) -> None:
        self._under_way: deque[tuple[int, int, float]] = deque(maxlen=STEPS_UNDER_WAY)
        self._light: deque[tuple[int, float]] = deque(maxlen=SAMPLES)  # the tokens and the seconds of each step
        self._heavy: deque[tuple[int, float]] = deque(maxlen=SAMPLES)
        self._last_ended_at = 0.0
        self._latest_light: list[float] = []
        self.least_step_seconds: float | None = None

    def step_scheduled(self, tokens: int, prompt_tokens: int, now: float) -> None:
        self._under_way.append((tokens, prompt_tokens, now))

    def step_ended(self, now: float) -> None:
        """Steps end in order. With async scheduling, one starts to run only when the one before it has ended."""
        if not self._under_way:
            return
        tokens, prompt_tokens, scheduled_at = self._under_way.popleft()
        seconds, self._last_ended_at = now - max(scheduled_at, self._last_ended_at), now
        if prompt_tokens >= HEAVY_TOKENS:
            self._heavy.append((tokens, seconds))
        elif tokens and prompt_tokens <= LIGHT_TOKENS:
            self._light.append((tokens, seconds))
            self._note_if_least(seconds)

    def _note_if_least(self, seconds: float) -> None:
        self._latest_light.append(seconds)
        if len(self._latest_light) == STEPS_FOR_LEAST:
            usual, self._latest_light = fmean(self._latest_light), []
            self.least_step_seconds = min(usual, self.least_step_seconds or usual)

    def busy_seconds(self, now: float) -> float:
        """For how long the core has been waiting for a step, and so has read no new request."""
        return now - max(self._under_way[-1][2], self._last_ended_at) if self._under_way else 0.0

    def estimate(self) -> tuple[float | None, float | None]:
        """Returns the fixed seconds of a step, and those for each token."""
        light_tokens = fmean([tokens for tokens, _ in self._light]) if self._light else 0.0
        light_seconds = _usual([seconds for _, seconds in self._light])
        slopes = ((s - (light_seconds or 0)) / max(n - light_tokens, n / 2) for n, s in self._heavy)
        per_token = _usual(slopes)
        return light_seconds and max(0.0, light_seconds - (per_token or 0) * light_tokens), per_token


def _usual(samples: Iterable[float]) -> float | None:
    """The mean without the slowest tenth, since a first step of some size may compile a kernel."""
    ordered = sorted(samples)
    return max(0.0, fmean(ordered[: max(1, len(ordered) * 9 // 10)])) if ordered else None
