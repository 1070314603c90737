"""Keeps the engines' own queues short when there are tenants, because an engine serves in order of arrival.

A request is sent only when its endpoints are about to run out of work, by their load reports, which count every
router's requests. All other waiting is done in the router, where it is fair. A tenant that is owed service does not
wait for that moment, or it would have to race the other routers for it. It also goes ahead of what does wait on an
engine.
"""

from collections.abc import Iterator

from kvpush_router.fleet.member import load_poll_seconds
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.forecast import Forecast
from kvpush_router.scheduling.load import has_room
from kvpush_router.scheduling.outlook import Outlooks
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Busy, Placement, Split, Unsplit
from kvpush_router.scheduling.request import RequestState

POLLS_AHEAD = 1.2  # an endpoint is given work to last until its next report, and a little longer
OBJECTIVE_SHARE = 0.5  # of the first token's objective. The rest is kept for the tenants that are owed service
ROOM_AHEAD_SECONDS = 1.2  # a prompt is computed while room for it is being freed, or that room would stand empty
PREFILLS_TRIED = 3


class BacklogLimit:
    def __init__(self, outlooks: Outlooks, picker: Picker, ttft_seconds: float | None) -> None:
        self._outlooks, self._picker, self._least_seconds = outlooks, picker, OBJECTIVE_SHARE * (ttft_seconds or 0)

    def place(self, request: RequestState, usual: Placement, snapshot: Snapshot, now: float) -> Placement:
        """Returns the usual placement, or one like it that would start sooner. Raises Busy if the request must wait."""
        if not all(map(self._outlooks.of, usual.endpoints)):
            return usual

        def may_go(placement: Placement, room_seconds: float) -> bool:
            will_have_room = self._seconds_to_room(request, placement) <= room_seconds
            return will_have_room and self.allows(request, placement, snapshot, now)

        if not request.is_owed and may_go(usual, 0):
            return usual
        choices = [
            each
            for each in (usual, *self._others(request, usual, snapshot, now))
            if all(map(self._outlooks.of, each.endpoints)) and (request.is_owed or may_go(each, ROOM_AHEAD_SECONDS))
        ]
        if not choices:
            raise Busy
        forecast = Forecast(self._outlooks, None, now, snapshot.prefills)
        return min(
            choices,
            key=lambda each: self._seconds_to_room(request, each) + self._first_token_seconds(request, each, forecast),
        )

    def allows(self, request: RequestState, placement: Placement, snapshot: Snapshot, now: float) -> bool:
        """Whether the endpoint that would compute the prompt has little else to compute."""
        outlook = self._outlooks.of(self._outlooks.prompt_work(request, placement)[0])
        most_seconds = max(self._least_seconds, POLLS_AHEAD * load_poll_seconds(len(snapshot.endpoints)))
        return outlook is None or outlook.backlog_seconds(now) <= most_seconds

    def _seconds_to_room(self, request: RequestState, placement: Placement) -> float:
        """How long the endpoint that answers will take to free blocks and a slot, at the rate at which answers end."""
        outlook, identity = self._outlooks.of(placement.endpoint), placement.endpoint.identity
        if not (outlook and outlook.streams and identity):
            return 0
        lacking = max(
            _turnovers(outlook.held_tokens, self._outlooks.tokens_of(request), identity.kv_cache_tokens),
            _turnovers(outlook.streams, 1, identity.max_requests),
        )
        steps = self._outlooks.answer_tokens.value / max(1.0, self._outlooks.tokens_per_step.value)
        return lacking * steps * outlook.light_step_seconds()

    def _first_token_seconds(self, request: RequestState, placement: Placement, forecast: Forecast) -> float:
        """A decode endpoint's streams count a little too, through its step time, and so break ties."""
        computer, tokens = self._outlooks.prompt_work(request, placement)
        computing, answering = self._outlooks.of(computer), self._outlooks.of(placement.endpoint)
        assert computing and answering
        return forecast.first_token_seconds(computing, tokens) + answering.light_step_seconds()

    def _others(self, request: RequestState, usual: Placement, snapshot: Snapshot, now: float) -> Iterator[Placement]:
        if isinstance(usual, Unsplit):
            endpoints = filter(has_room, self._picker.sample(snapshot.for_unsplit.endpoints))
            yield from (Unsplit(each, usual.reason) for each in endpoints)
            return
        backlogs = {
            prefill: outlook.backlog_seconds(now)
            for prefill in self._picker.sample(snapshot.prefills)
            if (outlook := self._outlooks.of(prefill)) and has_room(prefill)
        }
        for prefill in sorted(backlogs, key=backlogs.__getitem__)[:PREFILLS_TRIED]:
            pairs = self._picker.quick_pairs(snapshot, prefill, now)
            yield from (Split(pair) for pair in pairs if has_room(pair.decode, request.facts.tokens))


def _turnovers(taken: float, wanted: float, capacity: int | None) -> float:
    """The share of the running answers that must end before `wanted` fits. At most `capacity` is running."""
    return max(0, taken + wanted - capacity) / max(1, min(taken, capacity)) if capacity else 0
