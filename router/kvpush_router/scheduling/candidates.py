"""Lists where an attempt could run. The *usual* placement comes first, and is the first of these that applies:

1. A request that cannot be split, or whose prompt is too short to be worth it, goes to one endpoint.
2. A first attempt goes unsplit to a decode endpoint that a rollout has left without prefill, if the others need help.
3. A first attempt goes to the pair whose caches suit its prompt, or else to the least loaded pair. If the prompt seems
   to be cached on decode, decode is asked first, and may serve it alone.
4. After a failed handoff, the request goes to another pair, once. A stream that is resumed counts as such a retry.
5. With no pair left, it falls back to one endpoint, unless the fallback policy is Fail. An endpoint that has
   trouble only with handoffs is the last resort.

Then come other pairs. With objectives, so do pairs in which a decode endpoint stands in for prefill, and the whole
request on an endpoint of either role. A prompt goes to the other role's endpoint only just after that endpoint's
report. Routers poll at different moments, so each sees what the last one sent, and they do not all pounce on one idle
endpoint. The exception is a stand-in that has been cleared of streams: none can be harmed, so it counts as prefill.
"""

import random
from collections.abc import Iterator, Sequence

from kvpush_connector.contract import Connector, Role
from kvpush_router.errors import Harmful, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.load import FEW, has_room, is_ahead_of_siblings
from kvpush_router.scheduling.load_estimate import LoadEstimates
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Busy, Placement, Reason, Split, Unsplit
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.score import Choice
from kvpush_router.settings import FallbackPolicy, Settings

MAX_SPLIT_ATTEMPTS = 2
MAX_UNSPLIT_ATTEMPTS = 3
SUSPENDED = "This model is suspended, and has no engines until its spec.suspend is set to false."


class Candidates:
    def __init__(self, settings: Settings, estimates: LoadEstimates, picker: Picker, chance: random.Random) -> None:
        self._settings, self._estimates, self._picker, self._chance = settings, estimates, picker, chance

    def usual(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        """Raises Busy if a first attempt finds no room, and a Refusal if the request cannot be served."""
        if blame.is_harmful(request):
            raise Harmful("This request may be what ended or hung its engines, so it is not given to another.")
        if blame.is_at_fault(request):
            raise Unservable("Two engines failed to serve this request.")
        if snapshot.intent.is_suspended and not snapshot.endpoints:
            raise Unservable(SUSPENDED)
        reason = request.unsplit_reason
        if reason and not reason.is_fallback:
            return self._unsplit(request, snapshot, reason)
        if placement := (self._retry if request.is_retry else self._first)(request, snapshot, now):
            return placement
        reason = reason or (Reason.ONE_ROLE if snapshot.intent.has_one_role else Reason.NO_PAIR)
        if self._settings.fallback_policy is FallbackPolicy.FAIL:
            raise Unservable(f"The request could not be split ({reason}), and the fallback policy is Fail.")
        return self._unsplit(request, snapshot, reason)

    def all(self, choice: Choice, wants_stand_ins: bool) -> Iterator[Placement]:
        """Yields a first attempt's placements, from the usual one to those that depart the most from it."""
        usual, snapshot, sample = choice.usual, choice.snapshot, self._picker.sample
        if usual:
            yield usual
        # Wherever a request with no pair is put, the reason stays that, so that the fault still shows.
        reason = usual.reason if isinstance(usual, Unsplit) else choice.request.unsplit_reason
        may_cross_roles = self._settings.has_objectives
        fresh = self._estimates.just_reported(choice.now) if may_cross_roles else []
        if reason:
            yield from (Unsplit(each, reason) for each in sample(snapshot.for_unsplit.endpoints))
        else:
            yield from self._splits([*sample(snapshot.prefills), *filter(snapshot.pairs_from.get, fresh)], choice)
            stand_ins = [each for each in fresh if each in snapshot.stand_ins]
            if wants_stand_ins:
                some = sample(list(snapshot.stand_ins))
                stand_ins += [each for each in some if (it := self._estimates.of(each)) and not it.streams]
            yield from self._splits(stand_ins, choice)
        for endpoint in filter(snapshot.has, fresh):
            busy = Reason.PREFILL_BUSY if endpoint.role is Role.DECODE else Reason.DECODE_BUSY
            yield Unsplit(endpoint, reason or busy)

    def reason_not_to_split(self, facts: RequestFacts) -> Reason | None:
        if not facts.generates or not facts.can_split:
            return Reason.UNSPLITTABLE
        return Reason.SHORT_PROMPT if facts.tokens < self._settings.min_remote_prefill_tokens else None

    def needs_handoff(self, request: RequestState) -> bool:
        return request.unsplit_reason is None and not self._seems_cached(request)

    def _seems_cached(self, request: RequestState) -> bool:
        """Guesses whether decode has nearly all of the prompt. The guess is generous, because decode checks it."""
        affinity = request.affinity
        return bool(affinity.shared_tokens) and affinity.new_tokens < 2 * self._settings.min_remote_prefill_tokens

    def _first(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement | None:
        may_fall_back = self._settings.fallback_policy is FallbackPolicy.LOCAL
        if may_fall_back and (unpaired := self._picker.unpaired_decode(snapshot)):
            return Unsplit(unpaired, Reason.NO_PAIR)
        tokens, seems_cached = request.facts.tokens, self._seems_cached(request)
        preferred = self._picker.pair_by_affinity(snapshot, request.affinity, 0 if seems_cached else tokens, now)
        if pair := preferred or self._picker.pair_by_load(snapshot, tokens, now):
            # Only our own connector can be asked whether it has the prompt.
            can_ask = pair.decode.connector is Connector.KV_PUSH and pair.decode.identity and pair.prefill.identity
            local_below = self._settings.min_remote_prefill_tokens if seems_cached and can_ask else 0
            return Split(pair, local_below, by_affinity=pair is preferred)
        if not snapshot.settled:
            raise Busy  # an endpoint has just joined, and may complete a pair
        return None

    def _retry(self, request: RequestState, snapshot: Snapshot, now: float) -> Split | None:
        if request.unsplit_reason is Reason.PROMPT_MISMATCH or len(request.failed_pairs) >= MAX_SPLIT_ATTEMPTS:
            return None
        pair = self._picker.pair_for_retry(snapshot, request, now)
        return Split(pair) if pair else None

    def _unsplit(self, request: RequestState, snapshot: Snapshot, reason: Reason) -> Unsplit:
        candidates, stored_id = snapshot.for_unsplit, request.facts.stored_id
        if request.is_retry or stored_id or not candidates.endpoints:
            usable = list(filter(request.may_answer_on, snapshot.endpoints))
            last_resorts = list(filter(request.may_answer_on, snapshot.last_resorts))
            holders = [each for each in usable + last_resorts if stored_id and stored_id.startswith(each.id_prefix)]
            candidates = snapshot.order_for_unsplit(holders or usable or last_resorts)
        needs_room = request.facts.generates and not request.is_retry
        if candidates.endpoints and request.unsplit_failures < MAX_UNSPLIT_ATTEMPTS:
            return Unsplit(self._picker.single_endpoint(candidates, request.affinity, needs_room), reason)
        if needs_room and not snapshot.settled:
            raise Busy  # the last endpoint has left, and its successor has just joined
        raise Unservable("No engine is ready to serve this request.")

    def _splits(self, sources: Sequence[Endpoint], choice: Choice) -> Iterator[Split]:
        """Yields some pairs of the sources on which the prompt would cost the least.

        A stream that it makes miss counts as much as a wait of the first token's whole objective.
        """
        tokens, now = self._estimates.tokens_of(choice.request), choice.now
        costs = {
            source: choice.model.harm(source, tokens) * self._settings.patience_seconds + estimate.backlog_seconds(now)
            for source in sources
            if (estimate := self._estimates.of(source)) and has_room(source)
        }
        for source in sorted(costs, key=costs.__getitem__)[:FEW]:
            pairs = self._picker.quick_pairs(choice.snapshot, source, now)
            pairs = self._chance.sample(pairs, FEW) if len(pairs) > FEW else pairs
            yield from (Split(pair) for pair in pairs if not is_ahead_of_siblings(pair.decode))
