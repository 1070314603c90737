"""The ways in which the router itself refuses a request. Each message is for the client."""


class Refusal(Exception):
    status = 500


class BadRequest(Refusal):
    """The request cannot be read."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Overloaded(Refusal):
    """The request cannot wait, or has waited too long."""

    status = 429


class QueueFull(Overloaded):
    def __init__(self) -> None:
        super().__init__("Every engine is busy and the router's queue is full. Try again shortly.")


class NoRoom(Overloaded):
    """The request has waited for the whole queue timeout, in the router or on an engine."""

    def __init__(self, queue_seconds: float) -> None:
        super().__init__(f"No engine had room within {queue_seconds:g} s. Try again shortly.")


class OverQuota(Refusal):
    """Its tenant has had all that it may. That says nothing about the engines."""

    status = 429

    def __init__(self, message: str, headers: dict[str, str]) -> None:
        super().__init__(message)
        self.headers = headers


class Unservable(Refusal):
    """No endpoint may serve this request, and waiting would not help."""

    status = 503


class NotAwake(Unservable):
    """The request has waited for the whole queue timeout, for engines to start."""

    def __init__(self, queue_seconds: float) -> None:
        super().__init__(f"The model was asleep, and its engines did not start within {queue_seconds:g} s. Try again.")


class Harmful(Refusal):
    """Too many engines were lost while they had this request, so it may be the cause."""

    status = 502
