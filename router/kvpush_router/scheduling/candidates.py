"""Lists where an attempt could run. The *usual* placement is the first of these that applies:

1. A request that cannot be split, or whose prompt is too short to be worth it, goes to one endpoint.
2. A first attempt goes unsplit to a decode endpoint that a rollout has left without prefill, if the others need help.
3. A first attempt goes to the pair whose caches suit its prompt, or else to the least loaded pair. If the prompt seems
   to be cached on decode, decode is asked first, and may serve it alone.
4. After a failed handoff, the request goes to another pair, once. A stream that is resumed counts as such a retry.
5. With no pair left, it falls back to one endpoint, unless the fallback policy is Fail. An endpoint that has
   trouble only with handoffs is the last resort.

That is all that a retry has, or a fleet that makes no load reports. With fixed roles a first attempt also has other
pairs. With flexible roles it has the whole request on any endpoint, and any pair, in which a decode endpoint may stand
in for prefill. In a large fleet these are a sample, which also keeps routers from all choosing one idle endpoint.
"""

import itertools
import random
from collections.abc import Iterator, Sequence

from kvpush_connector.contract import Connector, Role
from kvpush_router.errors import Harmful, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.load import FEW, SAMPLE, has_room, is_ahead_of_siblings
from kvpush_router.scheduling.load_estimate import LoadEstimates
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Busy, Placement, Reason, Split, Unsplit
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.score import Choice, delay_of_computing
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

    def all(self, choice: Choice) -> Iterator[Placement]:
        """Yields a first attempt's placements."""
        usual, snapshot, sample = choice.usual, choice.snapshot, self._picker.sample
        # Wherever a request with no pair is put, the reason stays that, so that the fault still shows.
        reason = usual.reason if isinstance(usual, Unsplit) else choice.request.unsplit_reason
        if self._settings.may_cross_roles:
            endpoints = self._likely_endpoints(choice)
            for each in filter(snapshot.answers_like_decode, endpoints):
                yield Unsplit(each, reason or self._reason_to_stay_whole(choice, each))
            yield from () if reason else self._splits(endpoints, choice)
            return
        if usual:
            yield usual
        if reason:
            yield from (Unsplit(each, reason) for each in sample(snapshot.for_unsplit.endpoints))
        else:
            homes = filter(snapshot.pairs_from.get, choice.request.affinity.homes[:FEW])
            yield from self._splits([*homes, *sample(snapshot.prefills)], choice)

    def _likely_endpoints(self, choice: Choice) -> list[Endpoint]:
        """Those that have the most of the prompt, some that its session could move to, and some of all the others."""
        snapshot, affinity = choice.snapshot, choice.request.affinity
        if len(snapshot.endpoints) <= SAMPLE:
            return list(snapshot.endpoints)
        holders = list(filter(snapshot.has, [*affinity.homes[:FEW], *itertools.islice(affinity.cached, FEW // 2)]))
        near = list(snapshot.neighbours.borrowers_of(affinity.homes[0])) if affinity.homes else []
        usual = choice.usual.endpoints if choice.usual else ()
        return list(dict.fromkeys([*holders, *self._picker.sample(near or snapshot.endpoints), *usual[-1:]]))

    def _reason_to_stay_whole(self, choice: Choice, endpoint: Endpoint) -> Reason:
        computing = choice.model.computing(endpoint)
        if computing and computing.new_tokens < choice.model.tokens / 2:
            return Reason.CACHED_PREFIX
        if not isinstance(choice.usual, Split):
            return Reason.PREFILL_BUSY if endpoint.role is Role.DECODE else Reason.DECODE_BUSY
        prefill, decode = map(self._estimates.of, choice.usual.endpoints)
        if endpoint.role is Role.DECODE:
            return Reason.PREFILL_BUSY if prefill and prefill.backlog_seconds(choice.now) else Reason.NO_GAIN
        return Reason.DECODE_BUSY if decode and decode.streams else Reason.NO_GAIN

    def reason_not_to_split(self, facts: RequestFacts) -> Reason | None:
        if not facts.generates or not facts.can_split:
            return Reason.UNSPLITTABLE
        return Reason.SHORT_PROMPT if facts.tokens < self._settings.short_prompt_tokens else None

    def needs_handoff(self, request: RequestState) -> bool:
        return request.unsplit_reason is None and not self._seems_cached(request)

    def _seems_cached(self, request: RequestState) -> bool:
        """Guesses whether decode has nearly all of the prompt. The guess is generous, because decode checks it."""
        affinity = request.affinity
        return bool(affinity.shared_tokens) and affinity.new_tokens < 2 * self._settings.short_prompt_tokens

    def _first(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement | None:
        may_fall_back = self._settings.fallback_policy is FallbackPolicy.LOCAL
        if may_fall_back and (unpaired := self._picker.unpaired_decode(snapshot)):
            return Unsplit(unpaired, Reason.NO_PAIR)
        tokens, seems_cached = request.facts.tokens, self._seems_cached(request)
        preferred = self._picker.pair_by_affinity(snapshot, request.affinity, 0 if seems_cached else tokens, now)
        if pair := preferred or self._picker.pair_by_load(snapshot, tokens, now):
            # Only our own connector can be asked whether it has the prompt.
            can_ask = pair.decode.connector is Connector.KV_PUSH and pair.decode.identity and pair.prefill.identity
            local_below = self._settings.short_prompt_tokens if seems_cached and can_ask else 0
            return Split(pair, local_below)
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
        """Yields the pairs that would answer best, of the few sources that would compute the prompt best."""
        snapshot, model, homes = choice.snapshot, choice.model, choice.request.affinity.homes
        can_push = (each for each in sources if each in snapshot.pairs_from or each in snapshot.stand_ins)
        delays = {
            each: delay_of_computing(model, it) for each in can_push if has_room(each) and (it := model.computing(each))
        }
        for source in sorted(delays, key=delays.__getitem__)[: FEW - 1]:
            pairs = [
                pair for pair in self._picker.quick_pairs(snapshot, source, choice.now) if self._fits(pair, choice)
            ]
            yield from (Split(pair) for pair in pairs if pair.decode in homes)
            pairs = self._chance.sample(pairs, FEW) if len(pairs) > FEW else pairs
            yield from (Split(pair) for pair in pairs if pair.decode not in homes)

    def _fits(self, pair: Pair, choice: Choice) -> bool:
        miscount = self._estimates.tokens_per_estimate.value
        return has_room(pair.decode, choice.request.facts.tokens, miscount) and not is_ahead_of_siblings(pair.decode)
