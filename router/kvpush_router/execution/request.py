"""What execution needs from a client's request. The `api` package implements it, with the request's codec."""

from collections.abc import Mapping
from typing import Protocol

from kvpush_router.execution.sse import Event
from kvpush_router.scheduling.request import RequestFacts

Pieces = list[bytes]  # a body, in parts that its legs share so that it is never copied


class Request(Protocol):
    facts: RequestFacts
    method: str
    target: str  # the path and the query
    headers: Mapping[str, str]  # those that engines get
    client_id: str  # for the router's and the engines' logs. Each attempt has an id of its own
    size: int  # of the body, in bytes
    is_streamed: bool
    goes_first: bool  # on its engines, because its tenant is owed service

    def prefill_body(self, attempt_id: str, transfer: Mapping[str, object]) -> Pieces:
        """The body that makes an engine compute the prompt and stop."""

    def answer_body(self, attempt_id: str, transfer: Mapping[str, object] | None = None) -> Pieces:
        """The body for the engine that answers the client."""

    def forget_body(self) -> None:
        """Frees the body, once no further attempt can need it."""

    def is_preamble(self, event: Event) -> bool:
        """Whether an engine sends this event before it has done any work."""

    def is_engine_error(self, event: Event) -> bool:
        """Whether this event reports an error that is not the client's."""

    def is_aborted(self, answer: bytes) -> bool:
        """Whether a whole answer, or an event, says that the engine stopped the request short."""
