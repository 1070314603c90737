"""The one model of how long an endpoint's step takes. Routers place requests by it, and the operator sizes roles.

A step takes a fixed time, a time for each token of context that it reads for its streams, and a time for each token
that it computes. That last one grows with the token's position, since it attends to all before it. The endpoint learns
these from its own steps (see `engine.pace`), and sends them in its `load_report`.
"""

import math
from dataclasses import dataclass

from kvpush_connector.contract import Identity
from kvpush_connector.load_report import LoadReport

TELLING_BATCH = 8  # a smaller one says too little about what each stream adds to a step
UNREACHABLE = 1.1  # an objective for each token is out of reach below this many empty steps


def attention_pairs(position: float, tokens: float) -> float:
    """Counts each token of a chunk that starts at that position with each token before it."""
    return tokens * (position + tokens / 2)


@dataclass(frozen=True, slots=True)
class StepTimeModel:
    empty_seconds: float
    seconds_per_token: float  # at a prompt's start
    seconds_per_pair: float
    seconds_per_context: float  # of one stream like the present ones
    seconds_per_context_token: float | None  # none from an engine that is too old to learn it
    chunk_tokens: float  # the most that one step computes
    _streams: int  # that it had when it reported
    _reported_seconds: float  # of a step with their contexts, and no token
    _position: int  # of its latest prompts' tokens

    @staticmethod
    def of(identity: Identity, report: LoadReport) -> "StepTimeModel":
        """What the endpoint has not learned yet counts as taking no time."""
        seconds = report.step_seconds or 0.0
        empty = min(seconds, report.least_step_seconds or seconds)
        return StepTimeModel(
            empty,
            max(0.0, (report.seconds_per_token or 0.0) - report.seconds_per_pair * report.position),
            report.seconds_per_pair,
            (seconds - empty) / max(TELLING_BATCH, report.streams),
            report.seconds_per_context_token,
            max(1, identity.layout.chunk_tokens) if identity.layout else math.inf,
            report.streams,
            seconds,
            report.position,
        )

    @property
    def seconds_per_stream(self) -> float:
        return self.seconds_per_token + self.seconds_per_context

    def added_seconds(self, streams: float, context_tokens: float) -> float:
        """What more streams, with that much context together, add to each step."""
        if self.seconds_per_context_token is None:
            return streams * self.seconds_per_stream
        return streams * self.seconds_per_token + context_tokens * self.seconds_per_context_token

    def step_seconds(self, streams: float) -> float:
        """Of a step that has that many streams like the present ones, and no prompt."""
        more_context = (streams - self._streams) * self.seconds_per_context
        return self._reported_seconds + more_context + streams * self.seconds_per_token

    def work_seconds(self, tokens: float, pairs: float) -> float:
        """What prompts add to the steps that compute them."""
        return tokens * self.seconds_per_token + pairs * self.seconds_per_pair

    def prompt_seconds(self, tokens: float) -> float:
        """Of computing prompts like the latest ones, in whole chunks and beside no stream."""
        return self.work_seconds(tokens, tokens * self._position) + tokens * self.step_seconds(0) / self.chunk_tokens
