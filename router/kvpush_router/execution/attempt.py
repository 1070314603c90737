"""One attempt at serving a request, and its simplest kind: the whole request on one endpoint."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from kvpush_router.execution.client import EndpointClient, Response
from kvpush_router.execution.request import Request
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import EndpointUnreachable
from kvpush_router.metrics import Metrics
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import Answered, Outcome, Unreachable
from kvpush_router.scheduling.placement import Reason, Unsplit
from kvpush_router.settings import Settings


@dataclass(frozen=True)
class Context:
    """What all of a router's attempts share."""

    settings: Settings
    client: EndpointClient
    metrics: Metrics


class Attempt(ABC):
    """Whoever makes an attempt must close it, however it ends. Until then it counts as load."""

    prefill: Endpoint | None = None  # set if the attempt is split
    unsplit_reason: Reason | None = None  # set if it is served with no handoff
    response: Response | None = None

    def __init__(self, context: Context, request: Request, endpoint: Endpoint, reservation: Reservation) -> None:
        self.context, self.request, self.reservation = context, request, reservation
        self.endpoint = endpoint  # the one that answers
        # Never the client's id: a push matches KV to a request by id, so two requests must not share one.
        self.id = endpoint.id_prefix + secrets.token_hex(12)

    @abstractmethod
    async def run(self) -> Outcome:
        """Sends the request, and returns once the attempt has failed or `response` is ready for the client."""

    async def prefill_usage(self) -> dict[str, Any] | None:
        """Returns prefill's `usage` figures, if another endpoint computed the prompt."""
        return None

    def close(self, client_left: bool = False) -> None:
        if self.response:
            self.response.close()
        self.reservation.release()


class UnsplitAttempt(Attempt):
    def __init__(self, context: Context, request: Request, placement: Unsplit, reservation: Reservation) -> None:
        super().__init__(context, request, placement.endpoint, reservation)
        self.unsplit_reason = placement.reason

    async def run(self) -> Outcome:
        body = self.request.answer_body(self.id)
        try:
            self.response = await self.context.client.send(self.endpoint, self.request, self.id, body)
        except EndpointUnreachable as error:
            return Unreachable(str(error))
        return Answered(self.response.is_engine_error)
