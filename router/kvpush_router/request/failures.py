"""Turns what went wrong with an endpoint into an outcome for the scheduler."""

from kvpush_connector.journal import Fault
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Cause
from kvpush_router.request.response import Response
from kvpush_router.request.waits import EndpointUnreachable
from kvpush_router.scheduling.outcome import EndpointFailed, Trouble

TROUBLES = {Fault.DRAINING: Trouble.ABSENT, Fault.CRASHED: Trouble.CRASHED}
LOSSES = {Cause.HUNG: Trouble.HUNG, Cause.DEAD_CONNECTION: Trouble.DISCONNECTED}


def failure_in(response: Response, endpoint: Endpoint) -> EndpointFailed | None:
    """Returns None for a good response, and for an error that is the request's own."""
    if response.is_unexplained_error:
        return EndpointFailed(endpoint, Trouble.UNEXPLAINED, f"it gave an error, with status {response.status}")
    return None if response.fault in (None, Fault.REQUEST) else named_failure(endpoint, response.fault)


def named_failure(endpoint: Endpoint, fault: Fault) -> EndpointFailed:
    return EndpointFailed(endpoint, TROUBLES.get(fault, Trouble.DECLINED), f"it reports the fault {fault}")


def loss_of(endpoint: Endpoint, error: EndpointUnreachable) -> EndpointFailed:
    """The end of an endpoint that was draining is no surprise, so it casts no suspicion on its requests."""
    is_expected = not error.had_request or endpoint.is_draining
    return EndpointFailed(
        endpoint, Trouble.ABSENT if is_expected else LOSSES.get(error.cause, Trouble.LOST), str(error)
    )
