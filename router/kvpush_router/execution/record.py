"""All that is noted of one request while it is served, for the log, the metrics and its tenant's account."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvpush_router.execution.attempt import Attempt
from kvpush_router.execution.response import Response
from kvpush_router.execution.timeline import Stage, Timeline


class Tokens(NamedTuple):
    prompt: int = 0
    answer: int = 0
    are_estimated: bool = False


class _Usage(msgspec.Struct):
    """The counts in an answer's `usage`. Each API has some of these names."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def tokens(self) -> Tokens:
        inputs = (self.input_tokens, self.cache_read_input_tokens, self.cache_creation_input_tokens)
        prompt, answer = self.prompt_tokens or sum(filter(None, inputs)), self.completion_tokens or self.output_tokens
        return Tokens(max(0, prompt), max(0, answer or 0))


class _Answer(msgspec.Struct):
    usage: _Usage


_decode_answer = msgspec.json.Decoder(_Answer).decode


@dataclass(slots=True)
class Record:
    client_id: str
    timeline: Timeline
    tenant: str = ""
    generates: bool = False  # it has a valid key, and is for a route that generates
    estimated_prompt_tokens: int = 0  # none for a route that generates nothing
    attempts: list[Attempt] = field(default_factory=list)
    opener: Attempt | None = None  # the attempt that gave the client its first byte, or the latest until one has
    refusal: str | None = None  # the router's own error, if the request ended with one
    _counted: Tokens | None = None

    def note_attempt(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        if self.timeline.answered_at is None:
            self.opener, self.timeline.sent_at = attempt, time.monotonic()

    def note_answer(self) -> None:
        response, self.timeline.answered_at = self._last_response, time.monotonic()
        if response and response.rest is None and self.estimated_prompt_tokens and response.status < 400:
            self._counted = _tokens_in(response.head)

    def note_landed(self) -> None:
        self.timeline.landed_at = self.timeline.landed_at or time.monotonic()

    @property
    def _last_response(self) -> Response | None:
        return self.attempts[-1].response if self.attempts else None

    @property
    def is_complete(self) -> bool:
        """Whether the engine's stream has had its last token. Many clients hang up as soon as they have read it."""
        response = self._last_response
        return bool(response and response.events and (response.events.is_complete or response.events.receipt))

    @property
    def has_error_event(self) -> bool:
        response = self._last_response
        return bool(response and response.events and (response.events.fault or not response.is_good))

    def updated_timeline(self) -> Timeline:
        """Adds what the engines have said so far."""
        timeline, opener = self.timeline, self.opener
        if opener:
            timeline.is_split = opener.prefill is not None and opener.unsplit_reason is None
            timeline.is_streamed = opener.request.is_streamed
            timeline.answer_receipt = opener.response.receipt if opener.response else None
            timeline.prefilled_at, timeline.prefill_receipt = opener.prefill_result()
        return timeline

    def tokens(self) -> Tokens:
        """An engine gives no counts if it is left before the end, and nor do earlier releases' streams."""
        response = self._last_response
        if not (self.attempts and self.estimated_prompt_tokens) or (response and response.status >= 400):
            return Tokens()
        if self._counted:
            return self._counted
        if response and (receipt := response.receipt):
            return Tokens(receipt.prompt_tokens, receipt.answer_tokens)
        on_prefill = self.opener and self.opener.prefill_result()[1]
        streams = (each.response.events for each in self.attempts if each.response and each.response.events)
        prompt = on_prefill.prompt_tokens if on_prefill else self.estimated_prompt_tokens
        if response is None and not self.attempts[-1].request.is_streamed:  # it was left while it showed nothing
            decoding = self.updated_timeline().stages(time.monotonic())[Stage.DECODE]
            return Tokens(prompt, int(decoding / self.attempts[-1].context.token_seconds.value), are_estimated=True)
        return Tokens(prompt, sum(stream.commits or stream.plain_events for stream in streams), are_estimated=True)


def _tokens_in(answer: bytes) -> Tokens | None:
    try:
        return _decode_answer(answer).usage.tokens
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
