"""Places a request's first attempt so that as many requests as possible meet the objectives.

A placement's *worth* is the chance that the request meets them there, less its harm to others. See `forecast`.

1. The first one that is nearly sure to work, and has no long wait, is taken. The usual placement comes first, so a
   fleet with room to spare is routed just as without objectives, by cache affinity and the pairing plan. Then come
   other pairs, pairs in which a decode endpoint stands in for prefill, and the whole request on an endpoint of either
   role.
2. If none is sure, the worthiest is taken. Among equals, streams go to the fuller decode endpoint. While prefill is
   swamped they also keep off it and its stand-ins, which leaves those free to compute prompts.
3. A request with no placement of any worth is *late*. It waits, and gets only capacity that nobody is using.
4. One that has waited long is *overdue*. Those get a fixed share of the work whatever it costs, so that none starves.

A prompt goes to the other role's endpoint, or a late one to any, only just after that endpoint's report. Routers poll
at different moments, so each sees what the last one sent, and they do not all pounce on one idle endpoint. The
exception is a stand-in that has been cleared of streams: no stream can be harmed there, so it counts as prefill.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kvpush_connector.contract import Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.forecast import Forecast
from kvpush_router.scheduling.load import has_room, is_ahead_of_siblings
from kvpush_router.scheduling.outlook import Outlooks
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Busy, Late, Placement, Reason, Split, Unsplit
from kvpush_router.scheduling.request import RequestState
from kvpush_router.settings import Settings

MARGIN = 0.92  # the share of the first token's objective that a prediction may use
SHORT_WAIT = 0.2  # of that objective
SURE, WORTHWHILE, HARMLESS = 0.95, 0.25, 0.1
HASTE, PACKING = 0.6, 0.05  # what a whole objective's wait, and a full cache, count for beside worth
IN_THE_WAY = 0.6  # likewise, for a stream that is in the way
SWAMPED_SECONDS = 30  # after every prefill endpoint last had a long wait. It spans the pauses between bursts
PACKABLE = 0.3  # of decode's caches. If streams hold more, half of the engines cannot take them all
EARLY_RISK = 0.01  # of a miss, above which an answer does not start from prefill's token
FRESH_SECONDS = 0.1
SPARE_SECONDS = 0.3  # an endpoint with less to compute might run dry before its next report
OVERDUE_OBJECTIVES, OVERDUE_TIMEOUT_SHARE = 10, 0.25  # a request is overdue after the shorter of these
OVERDUE_SHARE = 0.5  # of a prompt token, for each one that is placed on time
MOST_CREDIT_PROMPTS = 4
PREFILLS_TRIED, PAIRS_TRIED = 3, 6  # the second is for each of the first


@dataclass(frozen=True, slots=True)
class Option:
    placement: Placement
    backlog_seconds: float  # where its prompt is computed
    first_token_seconds: float  # from now
    chance_of_pace: float
    harm: float
    fullness: float  # of the cache that its stream is in
    is_in_the_way: bool  # prefill is swamped, and its stream is on an endpoint that could compute others' prompts


class Triage:
    def __init__(self, settings: Settings, outlooks: Outlooks, picker: Picker, chance: random.Random) -> None:
        self.outlooks, self._picker, self._chance = outlooks, picker, chance
        self._tpot_seconds, longest_wait = settings.tpot_seconds, OVERDUE_TIMEOUT_SHARE * settings.queue_seconds
        self._ttft_seconds = settings.ttft_seconds or longest_wait
        self._overdue_seconds = min(OVERDUE_OBJECTIVES * self._ttft_seconds, longest_wait)
        self._swamped_until = 0.0
        self._credit = 0.0  # the prompt tokens that overdue requests may take
        self._room_wanted_until = 0.0  # by an overdue request. Until then, no other is placed

    def place(self, request: RequestState, usual: Placement | None, snapshot: Snapshot, now: float) -> Placement:
        """`usual` is None if the usual endpoints are full. Raises Busy, or Late if the request should wait behind."""
        forecast, waited = Forecast(self.outlooks, self._tpot_seconds, now, snapshot.prefills), now - request.arrived_at
        has_its_turn = waited >= self._overdue_seconds and self._credit > 0
        if now < self._room_wanted_until and not has_its_turn:
            raise self._wait(waited)
        if usual and not all(map(self.outlooks.of, usual.endpoints)):
            return usual
        time_left = MARGIN * self._ttft_seconds - waited

        def worth(option: Option) -> float:
            return option.chance_of_pace * (option.first_token_seconds <= time_left) - option.harm

        def rank(option: Option) -> float:
            haste = HASTE * option.first_token_seconds / self._ttft_seconds
            packing = PACKING * option.fullness - IN_THE_WAY * option.is_in_the_way
            return worth(option) - haste + packing + 1e-6 * self._chance.random()

        def is_sure(option: Option) -> bool:
            return worth(option) >= SURE and not (self._waits_long(option) or option.is_in_the_way)

        options: list[Option] = []
        for candidate in self._candidates(request, usual, snapshot, forecast):
            if option := self._option(request, candidate, snapshot, forecast):
                options.append(option)
                if is_sure(option):
                    break
        self._note_if_swamped(options, snapshot, now)
        if options and is_sure(options[-1]):
            return self._timed(options[-1], time_left, forecast)
        if worthwhile := [each for each in options if worth(each) >= WORTHWHILE]:
            return self._timed(max(worthwhile, key=rank), time_left, forecast)
        if placement := self._spare(options, now) or (has_its_turn and (self._least_harmful(options) or usual)):
            return replace(placement, is_late=True)
        if has_its_turn:
            self._room_wanted_until = now + SPARE_SECONDS
        raise self._wait(waited)

    def note(self, request: RequestState, placement: Placement) -> None:
        """An attempt that is on time earns credit for overdue requests, and a late one spends it."""
        tokens, (_, computed) = self.outlooks.tokens_of(request), self.outlooks.prompt_work(request, placement)
        if not placement.is_late:
            self._credit = min(self._credit + OVERDUE_SHARE * computed, max(self._credit, MOST_CREDIT_PROMPTS * tokens))
        elif self._credit > 0:
            self._credit, self._room_wanted_until = self._credit - computed, 0.0

    def _waits_long(self, option: Option) -> bool:
        return option.backlog_seconds > SHORT_WAIT * self._ttft_seconds

    def _note_if_swamped(self, options: Sequence[Option], snapshot: Snapshot, now: float) -> None:
        on_prefill = [each for each in options if each.placement.endpoints[0].role is Role.PREFILL]
        if any(isinstance(each.placement, Split) for each in on_prefill) and all(map(self._waits_long, on_prefill)):
            has_room_to_pack = self.outlooks.fullness(self._picker.sample(snapshot.for_unsplit.endpoints)) < PACKABLE
            self._swamped_until = now + SWAMPED_SECONDS * has_room_to_pack

    def _timed(self, option: Option, time_left: float, forecast: Forecast) -> Placement:
        """Gives up prefill's early token where the time is there, and short answers would pay for it."""
        placement, outlook = option.placement, self.outlooks.of(option.placement.endpoint)
        if isinstance(placement, Split) and outlook and forecast.risk_of_starting_early(outlook) > EARLY_RISK:
            has_time = option.first_token_seconds + 2 * outlook.light_step_seconds() <= time_left
            return replace(placement, may_start_early=not has_time)
        return placement

    def _spare(self, options: Sequence[Option], now: float) -> Placement | None:
        def is_spare(option: Option) -> bool:
            is_free = option.backlog_seconds <= SPARE_SECONDS and option.harm <= HARMLESS and option.chance_of_pace > 0
            return is_free and self._is_fresh(option.placement.endpoints[0], now)

        spare = list(filter(is_spare, options))
        return min(spare, key=lambda each: (each.is_in_the_way, each.first_token_seconds)).placement if spare else None

    def _least_harmful(self, options: Sequence[Option]) -> Placement | None:
        def cost(option: Option) -> float:
            return option.harm + option.first_token_seconds / self._ttft_seconds

        return min(options, key=cost).placement if options else None

    def _wait(self, waited: float) -> Busy:
        return Late() if waited >= MARGIN * self._ttft_seconds else Busy()

    def _candidates(
        self, request: RequestState, usual: Placement | None, snapshot: Snapshot, forecast: Forecast
    ) -> Iterator[Placement]:
        """Yields placements, from the usual one to those that depart the most from it."""
        now, tokens = forecast.now, self.outlooks.tokens_of(request)
        if usual:
            yield usual
        # Wherever a request with no pair is put, the reason stays that, so that the fault still shows.
        reason = usual.reason if isinstance(usual, Unsplit) else request.unsplit_reason
        fresh = [each for each in dict.fromkeys(self.outlooks.lately_reported) if self._is_fresh(each, now)]
        if reason:
            yield from (Unsplit(each, reason) for each in self._picker.sample(snapshot.for_unsplit.endpoints))
        else:
            prefills = [*self._picker.sample(snapshot.prefills), *filter(snapshot.pairs_from.__contains__, fresh)]
            yield from self._splits(prefills, snapshot, tokens, forecast)
            stand_ins = [each for each in fresh if each in snapshot.stand_ins]
            if now < self._swamped_until:
                some = self._picker.sample(list(snapshot.stand_ins))
                stand_ins += [each for each in some if (outlook := self.outlooks.of(each)) and not outlook.streams]
            yield from self._splits(stand_ins, snapshot, tokens, forecast)
        for endpoint in filter(snapshot.has, fresh):
            busy = Reason.PREFILL_BUSY if endpoint.role is Role.DECODE else Reason.DECODE_BUSY
            yield Unsplit(endpoint, reason or busy)

    def _splits(
        self, sources: Sequence[Endpoint], snapshot: Snapshot, tokens: float, forecast: Forecast
    ) -> Iterator[Split]:
        """Yields some pairs of the sources on which the prompt would cost the least."""
        costs = {
            source: forecast.harm(source, tokens) + outlook.backlog_seconds(forecast.now) / self._ttft_seconds
            for source in sources
            if (outlook := self.outlooks.of(source)) and has_room(source)
        }
        for source in sorted(costs, key=costs.__getitem__)[:PREFILLS_TRIED]:
            pairs = self._picker.quick_pairs(snapshot, source, forecast.now)
            pairs = self._chance.sample(pairs, PAIRS_TRIED) if len(pairs) > PAIRS_TRIED else pairs
            yield from (Split(pair) for pair in pairs if not is_ahead_of_siblings(pair.decode))

    def _option(
        self, request: RequestState, placement: Placement, snapshot: Snapshot, forecast: Forecast
    ) -> Option | None:
        """Returns None if an endpoint that has streams or would answer has no room, or nothing is known of one."""
        computer, computed = self.outlooks.prompt_work(request, placement)
        endpoint, tokens = placement.endpoint, self.outlooks.tokens_of(request)
        computing, answering = self.outlooks.of(computer), self.outlooks.of(endpoint)
        if not (computing and answering and forecast.has_room(endpoint, answering, tokens)):
            return None
        pushed_tokens = request.facts.tokens * (computer is not endpoint)
        if not has_room(endpoint, pushed_tokens, self.outlooks.tokens_per_estimate.value):
            return None
        is_stand_in = computer is not endpoint and computer.role is Role.DECODE
        if is_stand_in and not forecast.has_room(computer, computing, tokens):
            return None
        seconds = forecast.first_token_seconds(computing, computed)
        is_cached = computed < tokens / 2  # so it would be more work elsewhere
        cache_tokens = endpoint.identity and endpoint.identity.kv_cache_tokens
        return Option(
            placement,
            computing.backlog_seconds(forecast.now),
            seconds,
            forecast.chance_of_pace(answering, seconds) * forecast.chance_of_being_spared(endpoint, answering),
            forecast.harm(computer, computed),
            answering.held_tokens / cache_tokens if cache_tokens and computer is not endpoint else 0.0,
            not is_cached and self._is_wanted_for_prompts(endpoint, snapshot, forecast.now),
        )

    def _is_wanted_for_prompts(self, endpoint: Endpoint, snapshot: Snapshot, now: float) -> bool:
        return now < self._swamped_until and bool(self._picker.quick_pairs(snapshot, endpoint, now))

    def _is_fresh(self, endpoint: Endpoint, now: float) -> bool:
        outlook = self.outlooks.of(endpoint)
        return outlook is not None and now - outlook.reported_at <= FRESH_SECONDS
