"""A split attempt: what a handoff does whatever the connector. Each module in `strategies` adds one connector's part.

A handoff has two phases. In the first, prefill computes the prompt. In the second, the KV reaches decode. Prefill's 200
ends only the first, so the handoff has succeeded when decode answers, and not before.

A stream that starts from prefill's token answers before it has the KV. `run` then returns `Begun`, and `finish` waits
out the second phase.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable
from typing import Any

from kvpush_connector.contract import Progress
from kvpush_connector.journal import Fault
from kvpush_connector.receipt import Receipt
from kvpush_connector.transfer_params import TransferParams
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.request.attempt import Attempt, Context
from kvpush_router.request.deadlines import Deadlines
from kvpush_router.request.failures import failure_in, loss_of
from kvpush_router.request.journal import Journal
from kvpush_router.request.legs import LegFailed, Legs, PrefillRejected
from kvpush_router.request.response import Response
from kvpush_router.request.waits import EndpointUnreachable
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import (
    Answered,
    Begun,
    EndpointFailed,
    Failure,
    HandedOff,
    HandoffFailed,
    Outcome,
    Trouble,
)
from kvpush_router.scheduling.placement import Reason, Split

OTHER_LEG_SECONDS = 0.25  # how long to wait, after one leg's unexplained error, to see whether the other gives it too


class Handoff(Attempt):
    may_start_early = False  # decode is allowed to send prefill's token
    is_delivered = False

    def __init__(
        self, context: Context, request: ApiRequest, placement: Split, reservation: Reservation, journal: Journal | None
    ) -> None:
        super().__init__(context, request, placement, reservation, journal)
        self.placement, self.pair, self.prefill = placement, placement.pair, placement.pair.prefill
        self.has_wrong_usage = not (self.prefill.passes_cache_figures and self.endpoint.passes_cache_figures)
        self.legs = Legs(context, request, placement, self.id, reservation)
        self.deadlines = Deadlines(context.settings, context.client, context.clock, self.pair, self.id)

    @abstractmethod
    async def run_legs(self) -> Response:
        """Sends the legs in this connector's order, and returns decode's response."""

    @abstractmethod
    def time_transfer(self, response: Response) -> bool:
        """Records how long the KV took, unless prefill does that. Returns whether either of them has timed it."""

    async def run(self) -> Outcome:
        return await self._judge(self.run_legs())

    async def finish(self) -> Outcome:
        return await self._judge(self._wait_for_decodes_own_token())

    async def _wait_for_decodes_own_token(self) -> Response:
        assert self.response
        reading = asyncio.create_task(self.context.client.read_next_step(self.endpoint, self.response, self.is_movable))
        try:
            await self.deadlines.wait_for_transfer(reading, self.deadlines.transfer_allowance())
            return await reading
        finally:
            reading.cancel()

    async def _judge(self, answer: Awaitable[Response]) -> Outcome:
        try:
            response = await answer
        except PrefillRejected as rejected:
            if (response := rejected.response).status < 500:
                # The roles' flags may differ in what they accept. Decode is the judge, as it is of a short prompt.
                return HandoffFailed(Reason.UNSPLITTABLE)
        except LegFailed as failed:
            self.response = failed.response or self.response
            return await self._examine(failed.failure)
        except EndpointUnreachable as error:  # the prefill leg raises LegFailed instead
            return await self._examine(loss_of(self.endpoint, error))
        self.response = response
        if response.fault is Fault.HANDOFF:
            return await self._examine(HandoffFailed(Reason.DECODE_ERROR))
        if failure := failure_in(response, self.endpoint):
            return await self._examine(failure)
        stream = response.events
        is_early = self.may_start_early and stream and stream.commits == 1 and not (stream.is_complete or stream.fault)
        if is_early and not self.unsplit_reason:
            return Begun()
        self.is_delivered = response.is_good
        self.reservation.end_handoff()
        if self.unsplit_reason or not response.is_good:
            return Answered(is_error=not response.is_good)
        if self.may_start_early and response.has_ended_at_first_token:
            return Answered(is_error=False)  # it needed no KV, so it does not show that the link works
        return HandedOff(self.time_transfer(response))

    async def run_legs_together(self) -> Response:
        """Runs a push. Both legs leave at once, unless prefill's address has yet to be learned from its answer."""
        self.legs.start_prefill(self.is_movable)
        if address := self.pair.prefill.push_address:
            self.start_decode(address.for_decode(self.id))
        return await self.finish_legs()

    async def finish_legs(self) -> Response:
        """Waits for prefill, sends the decode leg unless it has left already, and waits for decode's response."""
        assert self.legs.prefill
        await self.deadlines.wait_for_prefill(self.legs.started())
        if self.legs.decode and not self.legs.prefill.done():
            return self.legs.decode.result()
        from_prefill = self.legs.prefill.result().kv_transfer_params
        decode = self.legs.decode or self.start_decode(TransferParams.after_prefill(self.id), from_prefill)
        allowance = self.deadlines.transfer_allowance()
        if not self.request.is_streamed:
            # A whole answer shows nothing until its end, which is too long to count the KV as on its way.
            self.reservation.end_handoff()
        # For the same reason only decode's progress can show a hang, and a plain vLLM cannot be asked for that.
        if self.request.is_streamed or self.endpoint.identity:
            await self.deadlines.wait_for_transfer(decode, allowance)
        return await decode

    def start_decode(
        self, params: TransferParams, from_prefill: dict[str, Any] | None = None
    ) -> asyncio.Task[Response]:
        params.first_token = self.may_start_early
        has_figures = params.local_below or "remote_prefill_cached_tokens" in (from_prefill or ())
        if self.has_wrong_usage and not has_figures:
            params.remote_prefill_cached_tokens = 0  # or all that decode receives would count as cached
        self.legs.decode = asyncio.create_task(self.ask_for_answer(params, from_prefill))
        return self.legs.decode

    async def prefill_usage(self) -> dict[str, Any] | None:
        if self.legs.prefill:
            await asyncio.wait([self.legs.prefill], timeout=self.context.settings.handoff_seconds)
        return self.legs.prefill_usage()

    def prefill_result(self) -> tuple[float | None, Receipt | None]:
        return self.legs.prefilled_at, self.legs.prefill_receipt

    def close(self, is_abandoned: bool = False) -> None:
        # Once decode has the KV, prefill is about to answer. Hanging up on it then would only waste the connection.
        self.legs.cancel(prefill_grace_seconds=self.context.settings.handoff_seconds if self.is_delivered else 0)
        super().close()

    async def _examine(self, failure: Failure) -> Outcome:
        """Looks for evidence that it was the request, and not the pair, that made the handoff fail."""
        client, (prefill, decode) = self.context.client, (self.pair.prefill, self.pair.decode)
        match failure:
            case HandoffFailed(Reason.PREFILL_ERROR | Reason.DECODE_ERROR as reason):
                reporter = prefill if reason is Reason.PREFILL_ERROR else decode
                if reporter.runs_kvpush and await client.progress(reporter, self.id) is Progress.MISMATCHED:
                    return HandoffFailed(Reason.PROMPT_MISMATCH)
            case EndpointFailed(trouble=Trouble.UNEXPLAINED) if self.response and self.response.status == 500:
                is_same = await self.legs.both_give(self.response, OTHER_LEG_SECONDS)
                if is_same and all(await asyncio.gather(client.is_healthy(prefill), client.is_healthy(decode))):
                    return Answered(is_error=True)
        if self.pair.prefill.identity is None:
            self.pair.prefill.push_address = None  # a plain vLLM may have restarted unnoticed
        return failure
