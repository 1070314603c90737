"""One attempt at serving a request, and its simplest kind: the whole request on one endpoint."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvpush_connector.contract import GOES_FIRST_PARAMETER, PushTime
from kvpush_connector.journal import Watch
from kvpush_connector.receipt import Receipt
from kvpush_router.clock import ResponsiveClock
from kvpush_router.execution.client import EndpointClient
from kvpush_router.execution.failures import failure_in, loss_of
from kvpush_router.execution.journal import Journal
from kvpush_router.execution.request import Request
from kvpush_router.execution.response import Response
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import EndpointUnreachable
from kvpush_router.metrics import Metrics
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import Answered, Outcome
from kvpush_router.scheduling.outlook import Ratio
from kvpush_router.scheduling.placement import Reason, Unsplit
from kvpush_router.settings import Settings
from kvpush_router.supervisor import Supervisor


@dataclass(frozen=True)
class Context:
    """What all of a router's attempts share."""

    settings: Settings
    client: EndpointClient
    metrics: Metrics
    clock: ResponsiveClock
    supervisor: Supervisor
    on_push_times: Callable[[Endpoint, list[PushTime]], None]  # takes what a prefill endpoint's answer lists
    token_seconds: Ratio = field(default_factory=lambda: Ratio(0.03, 10))  # the pace of the latest answers


def order_on(endpoint: Endpoint, request: Request) -> dict[str, bool]:
    """Returns the `kv_transfer_params` that put a leg first. Only endpoints that report their load know them."""
    return {GOES_FIRST_PARAMETER: True} if request.goes_first and endpoint.identity and endpoint.identity.load else {}


class Attempt(ABC):
    """Whoever makes an attempt must close it, however it ends. Until then it counts as load."""

    prefill: Endpoint | None = None  # set if the attempt is split
    unsplit_reason: Reason | None = None  # set if it is served with no handoff
    response: Response | None = None

    def __init__(
        self, context: Context, request: Request, endpoint: Endpoint, reservation: Reservation, journal: Journal | None
    ) -> None:
        self.context, self.request, self.reservation, self._journal = context, request, reservation, journal
        self.endpoint = endpoint  # the one that answers
        self.is_movable: Callable[[], bool] = lambda: True  # whether other endpoints could take the request over
        # Never the client's id: a push matches KV to a request by id, so two requests must not share one.
        self.id = endpoint.id_prefix + secrets.token_hex(12)

    @abstractmethod
    async def run(self) -> Outcome:
        """Sends the request, and returns once the attempt has failed or `response` is ready for the client."""

    async def finish(self) -> Outcome:
        """Waits for the rest of an attempt whose outcome was `Begun`. It adds what it reads to the response's head."""
        raise NotImplementedError

    async def ask_for_answer(self, transfer: Mapping[str, object]) -> Response:
        """Sends the client's request to the endpoint that answers, with `transfer` as its `kv_transfer_params`."""
        watch = Watch.FAULTS
        if self._journal:
            watch, transfer = self._journal.watch(self.endpoint), {**transfer, **self._journal.parameters()}
        body = self.request.answer_body(self.id, {**transfer, **order_on(self.endpoint, self.request)})
        return await self.context.client.send(self.endpoint, self.request, self.id, body, self.is_movable, watch)

    async def prefill_usage(self) -> dict[str, Any] | None:
        """Returns prefill's `usage` figures, if another endpoint computed the prompt."""
        return None

    def prefill_result(self) -> tuple[float | None, Receipt | None]:
        """Returns when the prefill leg was answered, and its receipt."""
        return None, None

    def close(self, client_left: bool = False) -> None:
        if self.response:
            self.response.close()
        self.reservation.release()


class UnsplitAttempt(Attempt):
    def __init__(
        self, context: Context, request: Request, placement: Unsplit, reservation: Reservation, journal: Journal
    ) -> None:
        super().__init__(context, request, placement.endpoint, reservation, journal)
        self.unsplit_reason = placement.reason

    async def run(self) -> Outcome:
        try:
            self.response = await self.ask_for_answer({})
        except EndpointUnreachable as error:
            return loss_of(self.endpoint, error)
        return failure_in(self.response, self.endpoint) or Answered(is_error=not self.response.is_good)
