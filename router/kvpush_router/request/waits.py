"""The requests that are waiting on each endpoint, so that they can be cut short when the fleet doubts it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from kvpush_router.errors import Overloaded
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Cause, Liveness
from kvpush_router.fleet.monitor import OWN_ERRORS, Fleet
from kvpush_router.request.http_exchange import ConnectionFailed, Exchange

STREAMS_AT_ONCE = 8


class EndpointUnreachable(Exception):
    def __init__(self, message: str, had_request: bool = True, cause: Cause = Cause.BROKEN) -> None:
        super().__init__(message)
        self.had_request = had_request  # false if it has not been heard from since before the request was sent
        self.cause = cause


class Waits(dict[Endpoint, set["Wait"]]):
    def cut_short(self, endpoint: Endpoint, cause: Cause, only_movable: bool) -> None:
        for wait in [wait for wait in self.get(endpoint, ()) if not only_movable or wait.is_movable()]:
            wait.cut(cause)

    def hand_over(self, draining: Endpoint) -> None:
        """Pauses the streams that can go on elsewhere with their KV. A few at a time keeps each one's pause short."""
        streams = (wait for wait in list(self.get(draining, ())) if wait.can_hand_over and wait.can_hand_over())
        for wait in list(itertools.islice(streams, STREAMS_AT_ONCE)):
            wait.can_hand_over = None
            wait.call.pause()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Wait:
    """Wraps I/O with an endpoint. Raises EndpointUnreachable if the connection breaks or the wait is cut short."""

    endpoint: Endpoint
    call: Exchange
    is_movable: Callable[[], bool]  # whether another endpoint could take over, unseen by the client
    _began_at: float
    _all: Waits
    _fleet: Fleet
    _liveness: Liveness
    can_hand_over: Callable[[], bool] | None = None  # set for a stream that is under way
    _cause: Cause = Cause.BROKEN  # any other means that it has been cut short

    def __enter__(self) -> Liveness:
        self._all.setdefault(self.endpoint, set()).add(self)
        return self._liveness

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._leave()
        if not isinstance(error, ConnectionFailed):
            return
        if error.errno in OWN_ERRORS:
            raise Overloaded("The router cannot open a connection now. Try again shortly.") from error
        if error.is_refused:
            self._fleet.set_aside(self.endpoint)
        else:
            self._fleet.poll_now(self.endpoint)
        was_silent_already = self._cause is Cause.SILENT and self._liveness.heard_at < self._began_at
        why = f"{self.endpoint.name}: {error if self._cause is Cause.BROKEN else self._cause}"
        raise EndpointUnreachable(why, not (error.is_refused or was_silent_already), self._cause) from error

    def cut(self, cause: Cause) -> None:
        """Makes the waiting code fail at once."""
        self._cause = cause
        self._leave()
        self.call.close()

    def _leave(self) -> None:
        if waits := self._all.get(self.endpoint):
            waits.discard(self)
            if not waits:
                del self._all[self.endpoint]
