"""Learns how long an endpoint's steps take, so that nobody has to profile it. It does no I/O.

*Light* steps have next to no prompt in them. They give a step's fixed time, and what each token of context adds.
*Heavy* steps have much of one. They give the time for each token, and how that grows with its position.

Each kind has a level and a slope. The level is from the latest steps, so it shows at once when an engine slows down.
The slope needs steps of many sizes, so it is from the latest few of each size, however old.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from kvpush_connector.load_report import FREEZE_SECONDS

LIGHT_TOKENS, HEAVY_TOKENS = 16, 256  # of prompts, in one step
SAMPLES = 32  # of each kind for the level, and of each size for the slope
MEMORY_SECONDS = 30  # a step that is older than the newest by this much counts for a third as much
LEAST_SPREAD_TOKENS = 1000  # sizes that differ by less say next to nothing about a slope
STEPS_FOR_LEAST = 64  # whose mean may be the quickest so far. A step that follows a late one seems too quick
STEPS_UNDER_WAY = 64  # more than the deepest pipeline has


class Step(NamedTuple):
    tokens: int
    prompt_tokens: int  # those of them that are of prompts
    context_tokens: int = 0  # of its streams
    pairs: float = 0.0  # of a prompt's token and one before it


class Sample(NamedTuple):
    size: float  # a light step's context, or the mean position of a heavy one's prompt tokens
    seconds: float  # for each of its units
    units: float  # 1 for a light step, and the prompt tokens of a heavy one
    at: float


@dataclass(frozen=True, slots=True)
class Line:
    """The seconds at the latest steps' mean size, and what each token more of size adds."""

    seconds: float
    size: float
    slope: float
    measured_at: float

    def at(self, size: float) -> float:
        return max(0.0, self.seconds + self.slope * (size - self.size))


class Samples:
    """Those of one kind of step."""

    def __init__(self) -> None:
        self._latest = deque[Sample](maxlen=SAMPLES)
        self._by_size = defaultdict[int, deque[Sample]](lambda: deque(maxlen=SAMPLES))
        self._slope, self._until_refit = 0.0, 0
        self._line: Line | None = None

    def __len__(self) -> int:
        return len(self._latest)

    def add(self, sample: Sample) -> None:
        self._latest.append(sample)
        (of_its_size := self._by_size[int(sample.size).bit_length()]).append(sample)
        self._line, self._until_refit = None, self._until_refit - 1 if len(of_its_size) == SAMPLES else 0

    def line(self) -> Line | None:
        if self._line is None and self._latest:
            if self._until_refit <= 0:
                self._slope, self._until_refit = self._fit_slope(), 8 * SAMPLES
            self._line = self._level()
        return self._line

    def _level(self) -> Line:
        """Leaves out the slowest tenth, since a first step of some size may compile a kernel."""
        slope, newest = self._slope, self._latest[-1].at
        usual = sorted(self._latest, key=lambda each: each.seconds - slope * each.size)
        total = seconds = size = 0.0
        for each in usual[: max(1, len(usual) * 9 // 10)]:
            weight = each.units * math.exp(max(-30, (each.at - newest) / MEMORY_SECONDS))
            total, seconds, size = total + weight, seconds + weight * each.seconds, size + weight * each.size
        seconds, size = max(0.0, seconds / total), size / total
        return Line(seconds, size, min(slope, seconds / max(1.0, size)), newest)

    def _fit_slope(self) -> float:
        """Fits a line through the medians of each size."""
        weights = [sum(each.units for each in samples) for samples in self._by_size.values()]
        sizes = [median(each.size for each in samples) for samples in self._by_size.values()]
        times = [median(each.seconds for each in samples) for samples in self._by_size.values()]
        middle = fmean(sizes, weights)
        covariance = fmean([(size - middle) * time for size, time in zip(sizes, times, strict=True)], weights)
        variance = fmean([(size - middle) ** 2 for size in sizes], weights)
        return max(0.0, covariance / (variance + LEAST_SPREAD_TOKENS**2))


class Pace:
    def __init__(self) -> None:
        self._under_way: deque[tuple[Step, float]] = deque(maxlen=STEPS_UNDER_WAY)
        self.light, self.heavy = Samples(), Samples()
        self._last_ended_at = self._seconds_per_token = 0.0
        self._latest_light: list[float] = []
        self.least_step_seconds: float | None = None
        self.prompt_seconds = self.frozen_seconds = 0.0  # see `Totals`

    def step_scheduled(self, step: Step, now: float) -> None:
        self._under_way.append((step, now))

    def step_ended(self, now: float) -> None:
        """Steps end in order. With async scheduling, one starts to run only when the one before it has ended."""
        if not self._under_way:
            return
        step, scheduled_at = self._under_way.popleft()
        seconds, self._last_ended_at = now - max(scheduled_at, self._last_ended_at), now
        if step.prompt_tokens > LIGHT_TOKENS:
            self._note_prompt(step, seconds, now)
        elif step.tokens:
            self.light.add(Sample(step.context_tokens, seconds - self._seconds_per_token * step.tokens, 1, now))
            self._note_if_least(seconds)

    def _note_prompt(self, step: Step, seconds: float, now: float) -> None:
        light = self.light.line()
        if light and len(self.light) == 1 and light.seconds > seconds:
            # A step with a prompt is never the quicker one. So the only light step so far included a warm-up.
            self.light, light = Samples(), None
        seconds -= light.at(step.context_tokens) if light else 0
        seconds -= self._seconds_per_token * (step.tokens - step.prompt_tokens)
        self.prompt_seconds += max(0.0, seconds)
        self.frozen_seconds += max(0.0, seconds - FREEZE_SECONDS)
        if (tokens := step.prompt_tokens) >= HEAVY_TOKENS:
            self.heavy.add(Sample(step.pairs / tokens, seconds / tokens, tokens, now))
            # A stream's token costs what a prompt's first does. Until light steps are known, that includes their time.
            self._seconds_per_token = line.at(0) if light and (line := self.heavy.line()) else 0.0

    def _note_if_least(self, seconds: float) -> None:
        self._latest_light.append(seconds)
        if len(self._latest_light) == STEPS_FOR_LEAST:
            usual, self._latest_light = fmean(self._latest_light), []
            self.least_step_seconds = min(usual, self.least_step_seconds or usual)

    def busy_seconds(self, now: float) -> float:
        """For how long the core has been waiting for a step, and so has read no new request."""
        return now - max(self._under_way[-1][1], self._last_ended_at) if self._under_way else 0.0

    def running_seconds(self, now: float) -> float:
        """For how long the oldest step has run, if it has a prompt. That prompt's tokens still count as to be done."""
        if not self._under_way or not self._under_way[0][0].prompt_tokens:
            return 0.0
        return now - max(self._under_way[0][1], self._last_ended_at)
