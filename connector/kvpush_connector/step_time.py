"""The one model of how long an endpoint's step takes. Routers place requests by it, and the operator sizes roles.

A step takes a fixed time, a time for each token that it computes, and a time for reading each stream's context. The
endpoint learns these from its latest steps (see `engine.pace`), and sends them in its `load_report`.

A prompt's time is linear in its tokens, and callers rely on that when they add prompts up. Its position counts only
through the mean of those latest steps, so a chunk that is far into a long prompt takes longer than predicted.
"""

import math
from dataclasses import dataclass

from kvpush_connector.contract import Identity
from kvpush_connector.load_report import LoadReport

TELLING_BATCH = 8  # a smaller one says too little about what each stream adds to a step
UNREACHABLE = 1.1  # an objective for each token is out of reach below this many empty steps


@dataclass(frozen=True, slots=True)
class StepTimeModel:
    empty_seconds: float
    seconds_per_token: float
    seconds_per_context: float  # of one stream
    chunk_tokens: float  # the most that one step computes
    _streams: int  # that it had when it reported
    _reported_seconds: float  # of a step with their contexts, and no token

    @staticmethod
    def of(identity: Identity, report: LoadReport) -> "StepTimeModel":
        """What the endpoint has not learned yet counts as taking no time."""
        seconds = report.step_seconds or 0.0
        empty = min(seconds, report.least_step_seconds or seconds)
        per_context = (seconds - empty) / max(TELLING_BATCH, report.streams)
        chunk_tokens = max(1, identity.layout.chunk_tokens) if identity.layout else math.inf
        return StepTimeModel(empty, report.seconds_per_token or 0.0, per_context, chunk_tokens, report.streams, seconds)

    @property
    def seconds_per_stream(self) -> float:
        return self.seconds_per_token + self.seconds_per_context

    def step_seconds(self, streams: float) -> float:
        """Of a step that has those streams, and no prompt."""
        more_context = (streams - self._streams) * self.seconds_per_context
        return self._reported_seconds + more_context + streams * self.seconds_per_token

    def prompt_seconds(self, tokens: float, streams: float = 0) -> float:
        """Of computing a prompt in whole chunks, each in a step with those streams."""
        return tokens * (self.seconds_per_token + self.step_seconds(streams) / self.chunk_tokens)
