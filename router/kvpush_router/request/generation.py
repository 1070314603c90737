"""One request from its admission to the end of its answer.

    async with Generation(...) as generation:
        await generation.pass_on(client)

Entering waits in the queue if need be, then runs `attempts` until one has a response for the client. The `relay` passes
that on. Leaving releases the endpoints.
"""

import asyncio
import time
from typing import Self

from kvpush_router.budget import Lease
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.usage import answer_with_usage
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.request.attempt import Context
from kvpush_router.request.attempts import Attempts
from kvpush_router.request.client import Output
from kvpush_router.request.history import History
from kvpush_router.request.journal import Journal
from kvpush_router.request.relay import Relay
from kvpush_router.request.response import Response
from kvpush_router.scheduling.scheduler import Scheduler
from kvpush_router.telemetry.record import Origin, Record, Side


class Generation:
    def __init__(
        self, context: Context, scheduler: Scheduler, fleet: Fleet, request: ApiRequest, lease: Lease, record: Record
    ) -> None:
        """`lease` holds the request's body."""
        self._context, self._scheduler, self._fleet, self._request = context, scheduler, fleet, request
        self._journal = Journal(request, lease, context.settings.resume_streams)
        self.history, self._record = History(record), record

    async def __aenter__(self) -> Self:
        """Raises a Refusal if the request cannot be served."""
        request, fleet, history = self._request, self._fleet, self.history
        attempts = self._attempts = Attempts(self._context, self._scheduler, fleet, request, self._journal, history)
        state = attempts.handle.request
        request.goes_first = state.is_owed and request.facts.sequences == 1  # thousands would pass everyone
        request.anchors, history.cached_share = state.anchors, state.cached_share
        if state.anchors:
            self._record.origin = Origin(state.anchors.conversation, request.facts.prefix.head, state.cached_share)
        history.estimated_prompt_tokens = request.facts.tokens_within(fleet.snapshot(state.arrived_at).most_tokens)
        try:
            placement = await attempts.place()
            self._record.timeline.placed_at = time.monotonic()
            await attempts.run_until_answered(placement)
        except BaseException as error:
            history.note_end()
            self._end(has_left=isinstance(error, asyncio.CancelledError))
            raise
        history.note_answer(self.response)
        if not attempts.unfinished:
            history.note_landed()
        if not self.response.events:
            request.forget_body()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._attempts.latest.close()
        self._end()

    @property
    def response(self) -> Response:
        """The one that the client is getting."""
        return self._attempts.response

    async def pass_on(self, client: Output) -> None:
        """Raises AnswerBroken."""
        relay = Relay(self._context, self._fleet, self._attempts, self._journal, self.history, self._record.timeline)
        await relay.pass_on(client)

    async def ask_for_counts(self) -> None:
        """Only its engine knows how much work it had done on a request whose client has left."""
        attempt = self._attempts.latest
        self.history.note_receipt(await self._context.client.receipt(attempt.endpoint, attempt.id))

    def settle(self) -> None:
        """Completes the record, and charges the tenant for what was used. Call it once, after leaving."""
        self.history.note_end()
        if (state := self._attempts.handle.request).canary:
            self._record.side = Side(state.canary, bool(state.is_for_canary))
        # A request that fails pays for its prompt too, or a tenant with only such requests would have every turn.
        tokens = self._record.tokens
        if tokens.prompt and not tokens.are_estimated:
            self._attempts.handle.learn_prompt_tokens(tokens.prompt, time.monotonic())
        self._attempts.handle.correct_charge(tokens.prompt or self.history.estimated_prompt_tokens, tokens.answer)

    async def correct_whole_answer(self) -> None:
        """Puts prefill's cache figures into a good answer that has all come, if decode did not know them."""
        response, codec = self.response, self._request.codec
        is_wrong = self._attempts.latest.has_wrong_usage and codec.cache_field in response.head
        if is_wrong and (usage := await self._attempts.latest.prefill_usage()):
            response.head = answer_with_usage(codec, response.head, usage)

    def _end(self, has_left: bool = False) -> None:
        self._attempts.handle.close(time.monotonic(), has_left)
        self._request.forget_body()  # now, and not whenever the garbage collector next runs
