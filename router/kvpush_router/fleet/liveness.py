"""When an endpoint was last heard from, and the requests that are waiting on it."""

from collections.abc import Callable
from dataclasses import dataclass, field


class ConnectionFailed(Exception):
    """One connection to an endpoint could not be opened, or broke."""

    def __init__(self, message: str, is_refused: bool = False, errno: int | None = None) -> None:
        super().__init__(message)
        self.is_refused, self.errno = is_refused, errno  # both are about opening it


class EndpointUnreachable(Exception):
    """The connection broke, or the endpoint fell silent, hung or was replaced."""

    def __init__(self, message: str, had_request: bool = True) -> None:
        super().__init__(message)
        self.had_request = had_request  # false if it has not been heard from since before the request was sent


@dataclass(eq=False, slots=True)
class Wait:
    cut: Callable[[], None]  # makes the waiting code fail at once
    is_movable: Callable[[], bool]  # whether another endpoint could take over, unseen by the client


@dataclass(eq=False)
class Liveness:
    """Its times are by the responsive clock."""

    heard_at: float
    hung_since: float | None = None
    waits: set[Wait] = field(default_factory=set)

    def cut_waits_short(self, only_movable: bool = False) -> None:
        for wait in [wait for wait in self.waits if not only_movable or wait.is_movable()]:
            self.waits.discard(wait)
            wait.cut()
