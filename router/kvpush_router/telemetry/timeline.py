"""Divides a request's time into stages, which add up to all of it. It does no I/O, and reads no clock."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kvpush_connector.receipt import Receipt


class Stage(StrEnum):
    """docs/monitoring.md says what each one covers."""

    CLIENT = "client"
    QUEUE = "queue"
    RETRY = "retry"
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"


_NO_TIME = dict.fromkeys(Stage, 0.0)


class Span(NamedTuple):
    stage: Stage
    start: float
    end: float


@dataclass(slots=True)
class Timeline:
    """The moments that a request has reached, by one clock. From `sent_at`, they are of the attempt that answered."""

    began_at: float
    read_at: float | None = None
    placed_at: float | None = None
    sent_at: float | None = None
    prefilled_at: float | None = None  # when the prefill leg was answered
    answered_at: float | None = None  # with a stream's first token, or a whole answer
    landed_at: float | None = None  # when a stream showed that decode had the KV, or that it would not get it
    ended_at: float = 0.0  # set as it ends, which may be a moment before it is reported
    is_split: bool = False
    is_streamed: bool = False
    # What the engines have said. The router alone cannot see a wait inside an engine, or into a whole answer.
    prefill_receipt: Receipt | None = None
    answer_receipt: Receipt | None = None
    pauses: dict[Stage, float] = field(default_factory=dict)  # the seconds that a stream lost after it had begun

    def pause(self, stage: Stage, seconds: float) -> None:
        self.pauses[stage] = self.pauses.get(stage, 0) + seconds

    def spans(self, now: float) -> list[Span]:
        """A request that never reached the end of some stage has spent the rest of its time there."""
        ends = [(Stage.CLIENT, self.read_at), (Stage.QUEUE, self.placed_at), (Stage.RETRY, self.sent_at)]
        if self.sent_at is not None:
            ends += (self._ends_if_split if self.is_split else self._ends_if_unsplit)(self.sent_at)
        spans, start = [], self.began_at
        for stage, reached_at in (*ends, (Stage.DECODE, None)):
            if (end := now if reached_at is None else min(reached_at, now)) > start:
                spans.append(Span(stage, start, end))
                start = end
        return spans

    def stages(self, now: float) -> dict[Stage, float]:
        seconds = _NO_TIME.copy()
        for stage, start, end in self.spans(now):
            seconds[stage] += end - start
        for stage, paused in self.pauses.items():
            moved = min(paused, seconds[Stage.DECODE])
            seconds[Stage.DECODE] -= moved
            seconds[stage] += moved
        return seconds

    def first_token_seconds(self, now: float) -> float | None:
        """For a whole answer, it is the time until decoding began."""
        if self.answered_at is None:
            return None
        if self.is_streamed:
            return self.answered_at - self.began_at
        return next((start for stage, start, _ in self.spans(now) if stage is Stage.DECODE), now) - self.began_at

    def _ends_if_unsplit(self, sent_at: float) -> list[tuple[Stage, float | None]]:
        steps = self.answer_receipt and self.answer_receipt.steps
        running_at = sent_at + (steps.waited if steps else 0)
        first_token_at = self.answered_at if self.is_streamed else running_at + (steps.first if steps else 0)
        return [(Stage.QUEUE, running_at), (Stage.PREFILL, first_token_at)]

    def _ends_if_split(self, sent_at: float) -> list[tuple[Stage, float | None]]:
        on_prefill, on_decode = self.prefill_receipt and self.prefill_receipt.steps, self.answer_receipt
        prefilled_at = min(filter(None, (self.prefilled_at, self.answered_at)), default=None)
        ends = [(Stage.QUEUE, sent_at + (on_prefill.waited if on_prefill else 0)), (Stage.PREFILL, prefilled_at)]
        if on_decode and (kv_wait := on_decode.kv_wait):
            # Decode's times start when its core has the request, which is about when prefill's had its own leg.
            steps_seconds = on_prefill.waited + on_prefill.first if on_prefill else None
            arrived_at = max(sent_at, prefilled_at - steps_seconds) if prefilled_at and steps_seconds else sent_at
            ends += [
                (Stage.QUEUE, arrived_at + kv_wait.until_room),
                (Stage.TRANSFER, arrived_at + kv_wait.until_landed),
            ]
            return [*ends, (Stage.QUEUE, arrived_at + (on_decode.steps.waited if on_decode.steps else 0))]
        if self.is_streamed:
            return [*ends, (Stage.TRANSFER, self.landed_at)]
        return [*ends, (Stage.TRANSFER, sent_at + (on_decode.steps.waited if on_decode and on_decode.steps else 0))]
