"""Counts the load that this router has put on each endpoint, and says when an endpoint is full or overloaded."""

from collections.abc import Callable, Collection

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.placement import Placement, Split

OVERLOAD_REQUESTS = 2
OVERLOAD_SHARE = 0.25
SIBLING_SHARE = 0.1
SAMPLE = 16  # the most endpoints that a choice looks at, so that its cost does not grow with the fleet
FEW = 4  # likewise, where each of them is costly to look at


def has_room(endpoint: Endpoint, handoff_tokens: int = 0, tokens_per_estimate: float = 1.0) -> bool:
    """Whether the endpoint can take one more request, which will receive that many tokens of KV.

    A request that waits for KV holds its blocks and cannot be preempted, so such requests may fill only half the cache.
    The counts are the router's estimates. From load reports it learns how far off they are.

    This sees only one router's requests. With load reports, `latency_model` also predicts the room that all leave.
    """
    if not endpoint.identity or not endpoint.requests:
        return True
    max_requests, cache_tokens = endpoint.identity.max_requests, endpoint.identity.kv_cache_tokens
    if max_requests and endpoint.requests >= max_requests:
        return False
    if cache_tokens and handoff_tokens and endpoint.handoff_tokens:
        return tokens_per_estimate * (endpoint.handoff_tokens + handoff_tokens) <= cache_tokens / 2
    return True


def mean_requests(endpoints: Collection[Endpoint]) -> float:
    return sum(endpoint.requests for endpoint in endpoints) / len(endpoints)


def overload_threshold(endpoints: Collection[Endpoint]) -> float:
    """Returns the number of requests at which an endpoint counts as much busier than these.

    That is 25% above their mean, and at least two requests above it. It limits prefix affinity, and it also balances
    traffic between the pairing groups of a rollout.
    """
    mean = mean_requests(endpoints)
    return mean + max(OVERLOAD_REQUESTS, OVERLOAD_SHARE * mean)


def is_ahead_of_siblings(endpoint: Endpoint) -> bool:
    """Whether one more request would make a data-parallel engine uneven.

    Each of its steps lasts as long as that of its busiest endpoint, so siblings get far less leeway than other
    endpoints do: less than one request above the others' mean, or 10% if that is more.
    """
    if not endpoint.kept_even_with:
        return False
    mean = mean_requests(endpoint.kept_even_with)
    return endpoint.requests >= mean + max(1, SIBLING_SHARE * mean)


class Load:
    """One request's part in one endpoint's counters. Ending it twice does no harm."""

    def __init__(self, endpoint: Endpoint, handoff_tokens: int, is_late: bool = False, sequences: int = 1) -> None:
        self._endpoint, self._tokens, self._sequences, self._is_late = endpoint, handoff_tokens, sequences, is_late
        endpoint.requests += sequences
        endpoint.late_requests += sequences * is_late
        endpoint.handoff_tokens += handoff_tokens

    def set_handoff_tokens(self, tokens: int) -> None:
        self._endpoint.handoff_tokens += tokens - self._tokens
        self._tokens = tokens

    def end(self) -> None:
        self.set_handoff_tokens(0)
        self._endpoint.requests -= self._sequences
        self._endpoint.late_requests -= self._sequences * self._is_late
        self._sequences = 0


class Reservation:
    """The load of one attempt, on one endpoint or two. Each part is given back as soon as its phase has ended."""

    def __init__(self, placement: Placement, tokens: int, on_room: Callable[[], None], sequences: int = 1) -> None:
        self._tokens, self._on_room = tokens, on_room
        self._answer = Load(placement.endpoint, 0, placement.is_late, sequences)
        self._prefill: Load | None = None
        self.on_release: Callable[[], None] | None = None
        if isinstance(placement, Split) and not placement.local_below:
            self.start_handoff(placement.pair.prefill)

    def start_handoff(self, prefill: Endpoint) -> None:
        """Counts the prompt on both endpoints. An attempt that asks decode first calls this if decode wants the KV."""
        self._prefill = Load(prefill, self._tokens)
        self._answer.set_handoff_tokens(self._tokens)

    def end_prefill(self) -> None:
        if self._prefill:
            self._prefill.end()
        self._on_room()

    def end_handoff(self) -> None:
        self._answer.set_handoff_tokens(0)
        self._on_room()

    def release(self) -> None:
        self._answer.end()
        if self.on_release:
            self.on_release()
            self.on_release = None
        self.end_prefill()
