"""Chooses who takes over from an endpoint that drains: its live sessions, and each of its running streams."""

from kvpush_connector.cache_report import MOST_HEIRS, Heir
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.blame import is_at_fault, is_harmful
from kvpush_router.scheduling.latency_model import LatencyModel
from kvpush_router.scheduling.load_estimate import LoadEstimates
from kvpush_router.scheduling.placement import Reason, Unsplit
from kvpush_router.scheduling.request import RequestState
from kvpush_router.scheduling.score import delay_of_answering
from kvpush_router.settings import Settings

FULLEST = 0.9  # that an heir's cache may get with live sessions


def heirs_of(leaving: Endpoint, snapshot: Snapshot, estimates: LoadEstimates, settings: Settings) -> tuple[Heir, ...]:
    known = ((each, estimates.of_streams(each)) for each in _successors(leaving, snapshot, settings))
    rooms = {
        each: FULLEST * it.cache_tokens - max(it.held_tokens, it.report.sessions.likely_tokens)
        for each, it in known
        if it and each.identity and each.identity.kv_cache_tokens
    }
    return tuple(Heir(each.peer, int(room)) for each, room in rooms.items() if room > 0)[:MOST_HEIRS]


def heir_of_stream(
    request: RequestState, snapshot: Snapshot, model: LatencyModel, settings: Settings
) -> Unsplit | None:
    """Returns where a stream can go on at once, with the KV that its draining endpoint still has."""
    leaving = request.resumes_from
    if leaving is None or snapshot.has(leaving) or not leaving.lends or is_harmful(request) or is_at_fault(request):
        return None
    alike = (each for each in _successors(leaving, snapshot, settings) if each.answer_flags == leaving.answer_flags)
    allowed = filter(request.may_answer_on, alike)
    delays = {
        each: delay_of_answering(it) + it.estimate.backlog_seconds(model.now)
        for each in allowed
        if (it := model.answering(each)) and not it.room_seconds and leaving.name not in it.estimate.report.cut_off_from
    }
    return (
        Unsplit(min(delays, key=delays.__getitem__), Reason.CACHED_PREFIX, lender=leaving, new_share=0)
        if delays
        else None
    )


def _successors(leaving: Endpoint, snapshot: Snapshot, settings: Settings) -> list[Endpoint]:
    borrowers = snapshot.neighbours.borrowers_of(leaving)
    return [each for each in borrowers if settings.may_cross_roles or each.role is leaving.role]
