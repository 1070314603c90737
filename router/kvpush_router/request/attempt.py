"""One attempt at serving a request, and its simplest kind: the whole request on one endpoint."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvpush_connector.journal import Watch
from kvpush_connector.receipt import Receipt
from kvpush_connector.transfer_params import PushTime, TransferParams
from kvpush_router.clock import ResponsiveClock
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.isolation import ATTEMPT_ID_LENGTH
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.request.client import EndpointClient
from kvpush_router.request.failures import failure_in, loss_of
from kvpush_router.request.journal import Journal
from kvpush_router.request.leg_params import describe_request
from kvpush_router.request.response import Response
from kvpush_router.request.waits import EndpointUnreachable
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.load_estimate import Ratio
from kvpush_router.scheduling.outcome import Answered, EndpointFailed, Outcome, Trouble
from kvpush_router.scheduling.placement import Placement, Reason, Unsplit
from kvpush_router.settings import Settings
from kvpush_router.supervisor import Supervisor
from kvpush_router.telemetry.metrics import Metrics

NO_SUCH_MEDIA = b"but data is not provided"  # in vLLM's error for a uuid that is not in its cache


@dataclass(frozen=True)
class Context:
    """What all of a router's attempts share."""

    settings: Settings
    client: EndpointClient
    metrics: Metrics
    clock: ResponsiveClock
    supervisor: Supervisor
    on_push_times: Callable[[Endpoint, Sequence[PushTime]], None]  # takes what a prefill endpoint's answer lists
    token_seconds: Ratio  # the pace of the latest answers


class Attempt(ABC):
    """Whoever makes an attempt must close it, however it ends. Until then it counts as load."""

    prefill: Endpoint | None = None  # set if the attempt is split
    unsplit_reason: Reason | None = None  # set if it is served with no handoff
    response: Response | None = None
    has_wrong_usage = False  # its counts of cached tokens must be replaced by `prefill_usage`

    def __init__(
        self,
        context: Context,
        request: ApiRequest,
        placement: Placement,
        reservation: Reservation,
        journal: Journal | None,
    ) -> None:
        self.context, self.request, self.reservation, self._journal = context, request, reservation, journal
        self._placement, self.endpoint = placement, placement.endpoint  # the one that answers
        self.is_movable: Callable[[], bool] = lambda: True  # whether other endpoints could take the request over
        # Never the client's id: a push matches KV to a request by id, so two requests must not share one.
        self.id = self.endpoint.id_prefix + secrets.token_hex((ATTEMPT_ID_LENGTH - len(self.endpoint.id_prefix)) // 2)

    @abstractmethod
    async def run(self) -> Outcome:
        """Sends the request, and returns once the attempt has failed or `response` is ready for the client."""

    async def finish(self) -> Outcome:
        """Waits for the rest of an attempt whose outcome was `Begun`. It adds what it reads to the response's head."""
        raise NotImplementedError

    async def ask_for_answer(
        self, params: TransferParams, from_prefill: Mapping[str, object] | None = None
    ) -> Response:
        """Sends the client's request to the endpoint that answers. `from_prefill` is a stock connector's own."""
        watch = Watch.FAULTS
        describe_request(params, self.request, self.endpoint, self._placement)
        if self._journal:
            watch, params.journal = self._journal.watch(self.endpoint), self._journal.steps_to_resume()
        body = self.request.answer_body(self.id, {**(from_prefill or {}), **params.as_dict()})
        return await self.context.client.send(self.endpoint, self.request, self.id, body, self.is_movable, watch)

    async def prefill_usage(self) -> dict[str, Any] | None:
        """Returns prefill's `usage` figures, if another endpoint computed the prompt."""
        return None

    def prefill_result(self) -> tuple[float | None, Receipt | None]:
        """Returns when the prefill leg was answered, and its receipt."""
        return None, None

    def close(self, is_abandoned: bool = False) -> None:
        if self.response:
            self.response.close()
        self.reservation.release()


class UnsplitAttempt(Attempt):
    def __init__(
        self, context: Context, request: ApiRequest, placement: Unsplit, reservation: Reservation, journal: Journal
    ) -> None:
        super().__init__(context, request, placement, reservation, journal)
        self.unsplit_reason = placement.reason

    async def run(self) -> Outcome:
        try:
            self.response = await self.ask_for_answer(TransferParams())
        except EndpointUnreachable as error:
            return loss_of(self.endpoint, error)
        if self.request.facts.cites_media and self.response.status == 400 and NO_SUCH_MEDIA in self.response.head:
            return EndpointFailed(self.endpoint, Trouble.LACKS_MEDIA, "it has not been sent that media")
        return failure_in(self.response, self.endpoint) or Answered(is_error=not self.response.is_good)
