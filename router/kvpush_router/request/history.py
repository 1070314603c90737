"""One request's attempts so far. It writes what they show into the request's record."""

import time

from kvpush_connector.receipt import Receipt
from kvpush_router.codecs.usage import tokens_in
from kvpush_router.request.attempt import Attempt
from kvpush_router.request.response import Response
from kvpush_router.scheduling.placement import served_as
from kvpush_router.telemetry.record import CacheUse, Record, Served, Tokens
from kvpush_router.telemetry.timeline import Stage


class History:
    opener: Attempt | None = None  # the attempt that gave the client its first byte, or the latest until one has
    estimated_prompt_tokens = 0  # none for a route that generates nothing
    cached_share = 0.0  # of its prompt, that was sent before
    _counted: Tokens | None = None

    def __init__(self, record: Record) -> None:
        self._record, self._timeline, self.attempts = record, record.timeline, list[Attempt]()

    def note_attempt(self, attempt: Attempt) -> None:
        self.attempts.append(attempt)
        self._record.attempt_ids.append(attempt.id)
        if self._timeline.answered_at is None:
            self.opener, self._timeline.sent_at = attempt, time.monotonic()
        else:
            self._record.resumed_on = attempt.endpoint

    def withdraw_attempt(self) -> None:
        """The one before it goes on."""
        self.attempts.pop()
        self._record.resumed_on = None if self.attempts[-1] is self.opener else self.attempts[-1].endpoint

    def note_answer(self, response: Response) -> None:
        self._timeline.answered_at = time.monotonic()
        is_whole = response.rest is None and self.estimated_prompt_tokens and response.status < 400
        if is_whole and (counts := tokens_in(response.head)):
            self._counted = Tokens(*counts)
        self._note_opener()

    def note_landed(self) -> None:
        self._timeline.landed_at = self._timeline.landed_at or time.monotonic()

    def note_receipt(self, receipt: Receipt | None) -> None:
        """A receipt with no prompt is from an engine that was still tokenizing it."""
        if receipt and receipt.prompt_tokens:
            self._counted = Tokens(receipt.prompt_tokens, receipt.answer_tokens)

    def note_end(self) -> None:
        self._note_opener()
        response = self._last_response
        self._record.tokens = self._tokens()
        self._record.cache_use = self._cache_use()
        self._record.has_error_event = bool(
            response and response.events and (response.events.fault or not response.is_good)
        )

    @property
    def lacks_counts(self) -> bool:
        """Whether an engine has worked on it, and may be able to say how much."""
        return self._tokens().are_estimated and self.attempts[-1].endpoint.identity is not None

    @property
    def is_complete(self) -> bool:
        """Whether the engine's stream has had its last token. Many clients hang up as soon as they have read it."""
        response = self._last_response
        return bool(response and response.events and (response.events.is_complete or response.events.receipt))

    @property
    def _last_response(self) -> Response | None:
        return self.attempts[-1].response if self.attempts else None

    def _note_opener(self) -> None:
        """Adds what the engines have said so far."""
        if opener := self.opener:
            timeline, prefill = self._timeline, None if opener.unsplit_reason else opener.prefill
            self._record.served = Served(served_as(opener.unsplit_reason, prefill), opener.endpoint, prefill)
            timeline.is_split, timeline.is_streamed = prefill is not None, opener.request.is_streamed
            timeline.answer_receipt = opener.response.receipt if opener.response else None
            timeline.prefilled_at, timeline.prefill_receipt = opener.prefill_result()

    def _cache_use(self) -> CacheUse | None:
        """Of the attempt that computed the prompt. A stream that went on elsewhere adds what was moved for that."""
        last = (response := self._last_response) and response.receipt
        receipt = self._timeline.prefill_receipt or last
        if not receipt or receipt.cached_tokens is None:
            return None
        expected, taken_along = int(self.cached_share * receipt.prompt_tokens), 0
        if last and self._record.resumed_on:
            taken_along = last.moved_tokens
            if receipt is last:  # vLLM counts no cache hit for a stream that it resumes
                return CacheUse(0, taken_along, max(0, expected - taken_along))
        moved = min(receipt.moved_tokens, receipt.cached_tokens)
        return CacheUse(receipt.cached_tokens - moved, moved + taken_along, max(0, expected - receipt.cached_tokens))

    def _tokens(self) -> Tokens:
        """They are estimated if the engine has given no counts, as when it is lost."""
        response, timeline = self._last_response, self._timeline
        if not (self.attempts and self.estimated_prompt_tokens) or (response and response.status >= 400):
            return Tokens()
        if self._counted:
            return self._counted
        if response and (receipt := response.receipt):
            return Tokens(receipt.prompt_tokens, receipt.answer_tokens)
        prompt = timeline.prefill_receipt.prompt_tokens if timeline.prefill_receipt else self.estimated_prompt_tokens
        if response is None and not timeline.is_streamed:  # it was left while it showed nothing
            decoding = timeline.stages(timeline.ended_at)[Stage.DECODE]
            return Tokens(prompt, int(decoding / self.attempts[-1].context.token_seconds.value), are_estimated=True)
        streams = (each.response.events for each in self.attempts if each.response and each.response.events)
        return Tokens(prompt, sum(stream.step_tokens or stream.plain_events for stream in streams), are_estimated=True)
