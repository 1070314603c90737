"""The two HTTP requests of one handoff, each run as a task: the prefill leg and the decode leg."""

import asyncio
import time
from typing import Any

import msgspec

from kvpush_router.execution.client import EndpointClient, Response
from kvpush_router.execution.request import Request
from kvpush_router.fleet.monitor import EndpointUnreachable
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.placement import Reason

PUSH_ADDRESS_FIELDS = ("remote_engine_id", "remote_host", "remote_port", "tp_size", "pp_size")


class LegFailed(Exception):
    """One leg failed or is overdue, which fails the handoff."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class PrefillRejected(Exception):
    """Prefill answered with a 4xx. That is the client's own error, so the client gets it as it is."""

    def __init__(self, response: Response) -> None:
        self.response = response


class PrefillAnswer(msgspec.Struct):
    kv_transfer_params: dict[str, Any]
    usage: dict[str, Any] | None = None


class Legs:
    def __init__(
        self, client: EndpointClient, request: Request, pair: Pair, attempt_id: str, reservation: Reservation
    ) -> None:
        self.prefill: asyncio.Task[PrefillAnswer] | None = None
        self.decode: asyncio.Task[Response] | None = None
        self.prefilled_at: float | None = None
        self._client, self._request, self._pair = client, request, pair
        self._id, self._reservation = attempt_id, reservation

    def start_prefill(self) -> asyncio.Task[PrefillAnswer]:
        self.prefill = asyncio.create_task(self._run_prefill())
        return self.prefill

    def start_decode(self, transfer: dict[str, Any]) -> asyncio.Task[Response]:
        """Sends the client's request to decode, with `transfer` as its `kv_transfer_params`."""
        transfer = transfer | {"handoff_id": self._id}
        if "local_below" not in transfer:  # or decode would report every token that it received as a cache hit
            transfer.setdefault("remote_prefill_cached_tokens", 0)
        body = self._request.answer_body(self._id, transfer)
        self.decode = asyncio.create_task(self._client.send(self._pair.decode, self._request, self._id, body))
        return self.decode

    def started(self) -> list[asyncio.Task[Any]]:
        return [leg for leg in (self.prefill, self.decode) if leg]

    def prefill_usage(self) -> dict[str, Any] | None:
        return self.prefill.result().usage if self.prefill and _has_succeeded(self.prefill) else None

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

    async def _run_prefill(self) -> PrefillAnswer:
        prefill = self._pair.prefill
        body = self._request.prefill_body(self._id, {"do_remote_decode": True, "handoff_id": self._id})
        try:
            response = await self._client.send(prefill, self._request, self._id, body)
        except EndpointUnreachable as error:
            raise LegFailed(Reason.PREFILL_UNREACHABLE) from error
        finally:
            self._reservation.end_prefill()
        self.prefilled_at = time.monotonic()
        response.close()
        if 400 <= response.status < 500:
            raise PrefillRejected(response)
        try:
            answer = msgspec.json.decode(response.head, type=PrefillAnswer)
        except msgspec.DecodeError as error:  # an error, or an answer with no transfer in it
            raise LegFailed(Reason.PREFILL_ERROR) from error
        # A plain vLLM serves no identity, so its answers are the only place to learn its address for later pushes.
        if prefill.identity is None and answer.kv_transfer_params.get("transfer_mode") == "push":
            prefill.push_address = {name: answer.kv_transfer_params.get(name) for name in PUSH_ADDRESS_FIELDS}
        return answer


def _has_succeeded(leg: asyncio.Task[Any]) -> bool:
    return leg.done() and not leg.cancelled() and leg.exception() is None


def _discard(leg: asyncio.Task[Any]) -> None:
    """Closes an ended leg's response. It also reads the leg's exception, which asyncio would otherwise log."""
    if _has_succeeded(leg) and isinstance(leg.result(), Response):
        leg.result().close()
