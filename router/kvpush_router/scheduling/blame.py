"""Decides whose fault a failed attempt was: the request's, an endpoint's, or a pair's. Blame needs evidence.

Engines that kvpush launches say whose fault an error is. A plain vLLM just gives a 5xx, and then the request's other
attempts are the evidence:

- If it succeeds elsewhere, the pair that failed was at fault.
- If two endpoints fail it with no link involved, the request is at fault. It gets that error, and nothing is blamed.

An engine that dies cannot say why. So each loss counts a little against every request that it had, and a request that
has been present at too many is not given to another. One of very many sequences gets no second chance, because it is
by far the likeliest cause.
"""

from dataclasses import dataclass

from kvpush_connector.contract import Role
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.outcome import (
    Answered,
    EndpointFailed,
    Failure,
    HandedOff,
    HandoffFailed,
    Outcome,
    Trouble,
)
from kvpush_router.scheduling.placement import Placement, Reason, Split
from kvpush_router.scheduling.request import RequestState

# A request is stopped after two crashes or hangs, or three losses. A request seldom makes a node fail.
SUSPICION = {Trouble.CRASHED: 3, Trouble.HUNG: 3, Trouble.LOST: 2, Trouble.DISCONNECTED: 2}
MOST_SUSPICION = 6
MANY_SEQUENCES = 128  # the most that OpenAI's API allows
HARMLESS_SECONDS = 60  # a stream that has run on one engine for this long did not cause the losses before it

ERRORS = {Role.PREFILL: Reason.PREFILL_ERROR, Role.DECODE: Reason.DECODE_ERROR}
LOSSES = {Role.PREFILL: Reason.PREFILL_UNREACHABLE, Role.DECODE: Reason.DECODE_UNREACHABLE}


@dataclass(frozen=True, slots=True)
class FailedHandoff:
    """A handoff that is to be counted as failed."""

    pair: Pair
    reason: Reason


def record_outcome(request: RequestState, placement: Placement, outcome: Outcome, now: float) -> list[FailedHandoff]:
    """Notes what the request's next attempt must avoid, and marks the pairs that are now known to have failed."""
    pair = placement.pair if isinstance(placement, Split) else None
    match outcome:
        case Answered(is_error=True):
            request.suspects.clear()
        case HandedOff() | Answered():
            return blame_suspects(request, now)
        case HandoffFailed(reason):
            assert pair
            request.failed_pairs.append(pair)
            request.unsplit_reason = reason
            if reason not in (Reason.PROMPT_MISMATCH, Reason.UNSPLITTABLE):
                pair.health.record_failure(now)
                return [FailedHandoff(pair, reason)]
        case EndpointFailed():
            return _record_endpoint_failure(request, pair, outcome)
    return []


def reason_for(failure: Failure, pair: Pair) -> Reason:
    """The name under which a handoff's failure is shown and counted. A stand-in counts as prefill."""
    if isinstance(failure, HandoffFailed):
        return failure.reason
    is_error = failure.trouble in (Trouble.UNEXPLAINED, Trouble.DECLINED)
    return (ERRORS if is_error else LOSSES)[Role.PREFILL if failure.endpoint is pair.prefill else Role.DECODE]


def blame_suspects(request: RequestState, now: float) -> list[FailedHandoff]:
    """Blames the pairs whose errors were unexplained."""
    suspects, request.suspects = request.suspects, []
    for pair, _ in suspects:
        pair.health.record_failure(now)
    return [FailedHandoff(*each) for each in suspects]


def _record_endpoint_failure(request: RequestState, pair: Pair | None, failure: EndpointFailed) -> list[FailedHandoff]:
    endpoint, trouble = failure.endpoint, failure.trouble
    note_loss(request, failure)
    if trouble is Trouble.DISCONNECTED:
        return []  # the same endpoints will do, on new connections
    may_be_the_link = trouble is Trouble.UNEXPLAINED and pair is not None and endpoint is pair.decode
    if not may_be_the_link:
        request.avoided.append(endpoint)
        request.unexplained_errors += trouble is Trouble.UNEXPLAINED
    if pair is None:
        request.unsplit_failures += trouble is not Trouble.LACKS_MEDIA
        return []
    request.unsplit_reason = reason = reason_for(failure, pair)
    request.failed_pairs.append(pair)
    if trouble is Trouble.UNEXPLAINED:
        request.suspects.append((pair, reason))
    return [FailedHandoff(pair, reason)] if reason in LOSSES.values() else []


def note_loss(request: RequestState, failure: EndpointFailed, streamed_seconds: float = 0) -> None:
    """Siblings end together, a moment apart. So the request now avoids them, and their loss does not count again."""
    if streamed_seconds > HARMLESS_SECONDS:
        request.suspicion, request.doubted = 0, []
    if failure.endpoint in request.doubted:
        return
    # A stream that was under way is seldom what hung its engine, and must outlive the request that was.
    trouble = Trouble.LOST if failure.trouble is Trouble.HUNG and streamed_seconds else failure.trouble
    has_ended_engine = trouble in (Trouble.LOST, Trouble.HUNG, Trouble.CRASHED)
    is_likely_cause = has_ended_engine and request.facts.sequences > MANY_SEQUENCES
    request.suspicion += MOST_SUSPICION if is_likely_cause else SUSPICION.get(trouble, 0)
    if has_ended_engine or trouble is Trouble.ABSENT:
        request.doubted += failure.endpoint.siblings


def is_at_fault(request: RequestState) -> bool:
    """Whether two endpoints have failed the request by themselves, and for no reason that they could give."""
    return request.unexplained_errors >= 2


def is_harmful(request: RequestState) -> bool:
    return request.suspicion >= MOST_SUSPICION
