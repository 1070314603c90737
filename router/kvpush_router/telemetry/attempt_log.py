"""Counts and logs what becomes of one request's attempts."""

import logging
from dataclasses import dataclass

from kvpush_common import router_contract
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.blame import FailedHandoff, reason_for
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
from kvpush_router.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


@dataclass(slots=True)
class AttemptLog:
    _metrics: Metrics
    _client_id: str

    def note_placed(self, placement: Placement) -> None:
        if placement.is_late:
            self._metrics.late.inc()
        if isinstance(placement, Split) and placement.pair.has_stand_in:
            self._metrics.stand_ins.inc()

    def note_outcome(self, placement: Placement, outcome: Outcome, attempt_id: str) -> None:
        match placement, outcome:
            case Split(pair), HandedOff():
                self._metrics.count_handoff(pair, router_contract.OK)
            case _, HandoffFailed(Reason.UNSPLITTABLE) | EndpointFailed(trouble=Trouble.LACKS_MEDIA):
                pass  # nothing is wrong with the engines
            case _ if isinstance(outcome, Failure):
                self._log_failure(placement, outcome, attempt_id)

    def note_unsplit(self, request: RequestState, reason: Reason, outcome: Answered, is_resume: bool) -> None:
        if request.facts.generates and not is_resume:
            self._metrics.unsplit_counter(reason).inc()
        if reason is Reason.UNSPLITTABLE and request.failed_pairs and not outcome.is_error:
            about = {"request_id": self._client_id, "prefill": request.failed_pairs[-1].prefill.name}
            log.warning("prefill rejected a request that decode accepts, so their flags differ", extra=about)

    def note_failed_handoffs(self, failed: list[FailedHandoff]) -> None:
        for each in failed:
            self._metrics.count_handoff(each.pair, each.reason)

    def note_broken(self, lost: Endpoint, failure: Failure, reason: str) -> None:
        log.warning("stream broken", extra=self._about_loss(lost, failure) | {"reason": reason})

    def note_resumed(self, lost: Endpoint, failure: Failure, resumed_on: Endpoint, seconds: float) -> None:
        self._metrics.count_resume(failure, seconds)
        log.info("stream resumed", extra=self._about_loss(lost, failure) | {"resumed_on": resumed_on.name})

    def _about_loss(self, lost: Endpoint, failure: Failure) -> dict[str, str]:
        error = failure.error if isinstance(failure, EndpointFailed) else f"its handoff failed: {failure.reason}"
        return {"request_id": self._client_id, "engine": lost.name, "error": error}

    def _log_failure(self, placement: Placement, failure: Failure, attempt_id: str) -> None:
        about = {"request_id": self._client_id, "engine_request_id": attempt_id, "engine": placement.endpoint.name}
        if isinstance(failure, EndpointFailed):
            about["error"] = failure.error
        if isinstance(placement, Split):
            about |= {"prefill": placement.pair.prefill.name, "reason": reason_for(failure, placement.pair)}
        log.warning("handoff failed" if isinstance(placement, Split) else "engine failed", extra=about)
