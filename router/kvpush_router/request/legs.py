"""The two HTTP requests of one handoff, each run as a task: the prefill leg and the decode leg."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec

from kvpush_connector.contract import Connector
from kvpush_connector.receipt import Receipt
from kvpush_connector.transfer_params import TransferParams
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.request.attempt import Context
from kvpush_router.request.failures import failure_in, loss_of
from kvpush_router.request.leg_params import describe_request
from kvpush_router.request.response import Response
from kvpush_router.request.waits import EndpointUnreachable
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import Failure, HandoffFailed
from kvpush_router.scheduling.placement import Reason, Split


class LegFailed(Exception):
    """One leg failed or is overdue, which fails the handoff."""

    def __init__(self, failure: Failure, response: Response | None = None) -> None:
        self.failure, self.response = failure, response


class PrefillRejected(Exception):
    """Prefill answered with an error that is the request's own."""

    def __init__(self, response: Response) -> None:
        self.response = response


class PrefillAnswer(msgspec.Struct):
    kv_transfer_params: dict[str, Any]
    usage: dict[str, Any] | None = None


class Legs:
    def __init__(
        self, context: Context, request: ApiRequest, placement: Split, attempt_id: str, reservation: Reservation
    ) -> None:
        self.prefill: asyncio.Task[PrefillAnswer] | None = None
        self.decode: asyncio.Task[Response] | None = None
        self.prefilled_at: float | None = None
        self.prefill_receipt: Receipt | None = None
        self._context, self._request, self._placement = context, request, placement
        self._id, self._reservation = attempt_id, reservation

    def start_prefill(self, is_movable: Callable[[], bool]) -> None:
        self.prefill = asyncio.create_task(self._run_prefill(is_movable))

    def started(self) -> list[asyncio.Task[Any]]:
        return [leg for leg in (self.prefill, self.decode) if leg]

    def prefill_usage(self) -> dict[str, Any] | None:
        return self.prefill.result().usage if self.prefill and _has_succeeded(self.prefill) else None

    async def both_give(self, error: Response, most_seconds: float) -> bool:
        """Whether both legs end with this very error."""
        if not (self.prefill and self.decode):
            return False
        _, running = await asyncio.wait(self.started(), timeout=most_seconds)
        failure = None if running else self.prefill.exception()
        if not (isinstance(failure, LegFailed) and failure.response and _has_succeeded(self.decode)):
            return False
        return all(
            (each.status, each.head) == (error.status, error.head) for each in (failure.response, self.decode.result())
        )

    def cancel(self, prefill_grace_seconds: float) -> None:
        """Hangs up on both endpoints. Prefill's leg may first go on for the grace period."""
        if self.prefill and prefill_grace_seconds and not self.prefill.done():
            timer = asyncio.get_running_loop().call_later(prefill_grace_seconds, self.prefill.cancel)
            self.prefill.add_done_callback(lambda _: timer.cancel())
        elif self.prefill:
            self.prefill.cancel()
        if self.decode:
            self.decode.cancel()
        for leg in self.started():
            if leg.done():
                _discard(leg)
            else:
                leg.add_done_callback(_discard)

    async def _run_prefill(self, is_movable: Callable[[], bool]) -> PrefillAnswer:
        prefill, client = self._placement.pair.prefill, self._context.client
        params = TransferParams.for_prefill(self._id)
        describe_request(params, self._request, prefill, self._placement)
        params.decode_has_leg = bool(self.decode) and prefill.connector is Connector.KV_PUSH
        body = self._request.prefill_body(self._id, params.as_dict())
        try:
            response = await client.send(prefill, self._request, self._id, body, is_movable, must_be_whole=True)
        except EndpointUnreachable as error:
            raise LegFailed(loss_of(prefill, error)) from error
        finally:
            self._reservation.end_prefill()
        self.prefilled_at, self.prefill_receipt = time.monotonic(), response.receipt
        response.close()
        if failure := failure_in(response, prefill):
            raise LegFailed(failure, response)
        if not response.is_good:
            raise PrefillRejected(response)
        try:
            answer = msgspec.json.decode(response.head, type=PrefillAnswer)
            is_pull = prefill.connector is Connector.NIXL_PULL  # whose parameters are only passed on
            params = TransferParams() if is_pull else msgspec.convert(answer.kv_transfer_params, TransferParams)
        except msgspec.DecodeError as error:  # an answer with no transfer in it
            raise LegFailed(HandoffFailed(Reason.PREFILL_ERROR)) from error
        if params.pushes:
            self._context.on_push_times(prefill, params.pushes)
        if prefill.identity is None and params.transfer_mode == "push":
            prefill.push_address = params
        return answer


def _has_succeeded(leg: asyncio.Task[Any]) -> bool:
    return leg.done() and not leg.cancelled() and leg.exception() is None


def _discard(leg: asyncio.Task[Any]) -> None:
    """Closes an ended leg's response. It also reads the leg's exception, which asyncio would otherwise log."""
    if _has_succeeded(leg) and isinstance(leg.result(), Response):
        leg.result().close()
