"""The score with objectives, under which as many requests as possible meet them.

An option's *worth* is the chance that the request meets them there, less its harm to others. See `latency_model`.

1. The first option that is nearly sure to work, and has no long wait, is taken. The usual placement comes first, so a
   fleet with room to spare is routed just as without objectives, by cache affinity and the pairing plan.
2. If none is sure, the worthiest and soonest is taken. While prefill is swamped, streams keep off it and its
   stand-ins, which leaves those free to compute prompts.
3. A request with no option of any worth is *late*. It waits, and gets only capacity that nobody is using, just after
   that endpoint's report.
4. One that has waited long is *overdue*. Those get a fixed share of the work whatever it costs, so that none starves.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from kvpush_connector.contract import Role
from kvpush_router.scheduling.latency_model import USABLE, Option
from kvpush_router.scheduling.load_estimate import LoadEstimates
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Busy, Late, Placement, Split
from kvpush_router.scheduling.request import RequestState
from kvpush_router.scheduling.score import Choice
from kvpush_router.settings import Settings

SHORT_WAIT = 0.2  # of the first token's objective
SMALL_CHANCE = 0.1  # of a miss, of harm, or of meeting the objectives
IN_THE_WAY = 0.6  # what that takes from a stream's worth, while prefill is swamped
SWAMPED_SECONDS = 30  # after every prefill endpoint last had a long wait. It spans the pauses between bursts
PACKABLE = 0.3  # of decode's caches. If streams hold more, half of the engines cannot take them all
EARLY_RISK = 0.01  # of a miss, above which an answer does not start from prefill's token
OVERDUE_OBJECTIVES = 10  # a request is overdue after that many, or sooner if the queue's timeout is short
OVERDUE_SHARE = 0.5  # of a prompt token, for each one that is placed on time
MOST_CREDIT_PROMPTS = 4


class SloPolicy:
    def __init__(self, settings: Settings, estimates: LoadEstimates, picker: Picker, chance: random.Random) -> None:
        self._estimates, self._picker, self._chance = estimates, picker, chance
        self._ttft_seconds = settings.patience_seconds
        self._overdue_seconds = min(OVERDUE_OBJECTIVES * self._ttft_seconds, settings.long_wait_seconds)
        self._swamped_until = 0.0
        self._credit = 0.0  # the prompt tokens that overdue requests may take
        self._room_wanted_until = 0.0  # by an overdue request. Until then, no other is placed

    def is_good_enough(self, choice: Choice, option: Option) -> bool:
        return self._worth(choice, option) >= 1 - SMALL_CHANCE and not (
            self._waits_long(option) or self._is_in_the_way(choice, option)
        )

    def pick(self, choice: Choice, options: Sequence[Option]) -> Placement:
        if placement := self._best(choice, options):
            return placement
        raise Late if self._time_left(choice) <= 0 else Busy

    def wants_stand_ins(self, now: float) -> bool:
        return now < self._swamped_until

    def note(self, request: RequestState, placement: Placement) -> None:
        """An attempt that is on time earns credit for overdue requests, and a late one spends it."""
        tokens, (_, computed) = self._estimates.tokens_of(request), self._estimates.prompt_work(request, placement)
        if not placement.is_late:
            self._credit = min(self._credit + OVERDUE_SHARE * computed, max(self._credit, MOST_CREDIT_PROMPTS * tokens))
        elif self._credit > 0:
            self._credit, self._room_wanted_until = self._credit - computed, 0.0

    def _best(self, choice: Choice, options: Sequence[Option]) -> Placement | None:
        has_its_turn = choice.now - choice.request.arrived_at >= self._overdue_seconds and self._credit > 0
        if choice.now < self._room_wanted_until and not has_its_turn:
            return None
        with_room = [each for each in options if not each.room_seconds]
        on_time, late = self._on_time(choice, with_room), self._spare(choice, with_room)
        if has_its_turn:
            late = late or self._least_harmful(with_room or options)
        self._note_if_swamped(choice)
        if on_time:
            return self._with_first_token_timed(choice, on_time)
        if late:
            return replace(late.placement, is_late=True)
        if has_its_turn:
            self._room_wanted_until = choice.now + choice.seconds_to_next_report
        return None

    def _on_time(self, choice: Choice, options: Sequence[Option]) -> Option | None:
        def rank(option: Option) -> float:
            cost = option.first_token_seconds / self._ttft_seconds + IN_THE_WAY * self._is_in_the_way(choice, option)
            return self._worth(choice, option) - cost + 1e-6 * self._chance.random()

        if options and self.is_good_enough(choice, options[-1]):
            return options[-1]
        return max((each for each in options if self._worth(choice, each) >= SMALL_CHANCE), key=rank, default=None)

    def _spare(self, choice: Choice, options: Sequence[Option]) -> Option | None:
        def is_spare(option: Option) -> bool:
            may_run_dry = option.backlog_seconds <= choice.seconds_to_next_report
            is_free = may_run_dry and option.harm <= SMALL_CHANCE and option.chance_of_pace > 0
            return is_free and self._estimates.has_just_reported(option.placement.endpoints[0], choice.now)

        spare = filter(is_spare, options)
        return min(spare, key=lambda each: (self._is_in_the_way(choice, each), each.first_token_seconds), default=None)

    def _least_harmful(self, options: Sequence[Option]) -> Option | None:
        return min(options, key=lambda each: each.harm + each.first_token_seconds / self._ttft_seconds, default=None)

    def _time_left(self, choice: Choice) -> float:
        return USABLE * self._ttft_seconds - (choice.now - choice.request.arrived_at)

    def _worth(self, choice: Choice, option: Option) -> float:
        is_in_time = not option.room_seconds and option.first_token_seconds <= self._time_left(choice)
        return option.chance_of_pace * is_in_time - option.harm

    def _waits_long(self, option: Option) -> bool:
        return option.backlog_seconds > SHORT_WAIT * self._ttft_seconds

    def _is_in_the_way(self, choice: Choice, option: Option) -> bool:
        """Whether prefill is swamped, and the stream would be on an endpoint that could compute others' prompts."""
        if option.is_cached or choice.now >= self._swamped_until:
            return False
        return bool(self._picker.quick_pairs(choice.snapshot, option.placement.endpoint, choice.now))

    def _note_if_swamped(self, choice: Choice) -> None:
        with_room = (each for each in choice.seen if not each.room_seconds)
        on_prefill = [each for each in with_room if each.placement.endpoints[0].role is Role.PREFILL]
        if any(isinstance(each.placement, Split) for each in on_prefill) and all(map(self._waits_long, on_prefill)):
            fullness = self._estimates.fullness(self._picker.sample(choice.snapshot.for_unsplit.endpoints))
            self._swamped_until = choice.now + SWAMPED_SECONDS * (fullness < PACKABLE)

    def _with_first_token_timed(self, choice: Choice, option: Option) -> Placement:
        """Holds the first token back until the KV lands, if the TTFT objective allows.

        Sending it early lengthens the next gap, which can make a short answer miss its TPOT objective.
        """
        placement = option.placement
        if isinstance(placement, Split) and choice.model.risk_of_starting_early(placement.endpoint) > EARLY_RISK:
            has_time = option.first_token_seconds + 2 * option.step_seconds <= self._time_left(choice)
            return replace(placement, may_start_early=not has_time)
        return placement
