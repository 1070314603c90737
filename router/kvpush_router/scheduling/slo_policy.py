"""The score with objectives, under which as many requests as possible meet them.

An option's *worth* is the chance that the request meets them there, less its harm to others. See `slo_risk`.

1. The option with the most worth is taken, less a little for its delay, and for leaving the roles.
2. A request with no option of any worth is *late*. It waits, and gets only capacity that nobody is using.
3. One that has waited for its whole objective is *overdue*. Those get a fixed share of the work whatever it costs, so
   that none starves.

Under a load of very short prompts, the score is the least delay.
"""

import random
from collections.abc import Sequence

from kvpush_connector.contract import Role
from kvpush_router.scheduling.latency_model import Option
from kvpush_router.scheduling.placement import Busy, Late, Split
from kvpush_router.scheduling.score import Choice, delay_of, first_token_weight, jittered_delay
from kvpush_router.scheduling.slo_risk import USABLE, SloRisk
from kvpush_router.settings import Settings

SMALL_CHANCE = 0.1  # of harm, or of meeting the objectives
MARGIN = 1.1  # on a first token's predicted time
EARLY_RISK = 0.01  # of a miss, above which an answer does not start from prefill's token
# The next three are costs, in misses.
SLOW_FIRST_TOKEN = 0.6  # that takes its whole objective. This keeps queues short
CROSSING = 0.12  # of a prompt on decode, or an answer on prefill. Each may meet work that no report has shown yet
LEAST_DELAY_FOR_A_MISS = 30  # times the first token's objective. It is more where first tokens have a large weight
OVERDUE_SHARE = 0.25  # of a second of prompts, for each one that is placed on time
MOST_CREDIT = 2  # times the first token's objective, in seconds of prompts. So the late part of a burst is soon served
PROMPTS_FOR_A_MEAN = 30


class SloPolicy:
    def __init__(self, settings: Settings, chance: random.Random) -> None:
        self._chance, self._ttft_seconds, self._tpot_seconds = chance, settings.patience_seconds, settings.tpot_seconds
        self._overdue_seconds = min(self._ttft_seconds, settings.long_wait_seconds)
        self._credit = MOST_CREDIT * self._ttft_seconds  # the seconds of prompts that overdue requests may take
        self._prompt_seconds = self._ttft_seconds / 10  # the mean of the latest. It starts as not light

    def pick(self, choice: Choice, options: Sequence[Option]) -> Option:
        if options and self._is_light(options[0]):
            return min(options, key=lambda each: jittered_delay(choice, each, self._chance))
        risk, time_left = SloRisk(choice.model, self._tpot_seconds), self._time_left(choice)
        for_a_miss = max(LEAST_DELAY_FOR_A_MISS, 2 * first_token_weight(choice.model)) * self._ttft_seconds

        def worth(option: Option) -> float:
            seconds = option.room_seconds + MARGIN * option.computing.first_token_seconds + option.handoff_seconds
            return (risk.chance_of_pace(option) if seconds <= time_left else 0.0) - risk.harm(option)

        def cost(option: Option) -> float:
            return self._cost(choice, option) + jittered_delay(choice, option, self._chance) / for_a_miss

        ranked = sorted(((worth(each), cost(each), each) for each in options), key=lambda it: it[1] - it[0])
        for its_worth, _, option in ranked:
            # A slim chance is not worth computing again what is cached elsewhere.
            is_wasteful = option is not ranked[0][2] and option.computing.repeated_seconds > self._ttft_seconds / 10
            if its_worth >= SMALL_CHANCE and not is_wasteful:
                return self._with_first_token_timed(option, risk, time_left)
        if ranked and (
            late := ranked[0][2] if _is_spare(choice, ranked[0][2], risk) else self._overdue(choice, options, risk)
        ):
            late.placement.is_late = True
            return late
        raise Late if time_left <= 0 else Busy

    def note(self, option: Option) -> None:
        """An attempt that is on time earns credit for overdue requests, and a late one spends it."""
        seconds = option.computing.work_seconds
        self._prompt_seconds += (seconds - self._prompt_seconds) / PROMPTS_FOR_A_MEAN
        if not option.placement.is_late:
            self._credit = min(self._credit + OVERDUE_SHARE * seconds, MOST_CREDIT * self._ttft_seconds)
        elif self._credit > 0:
            self._credit -= seconds

    def _is_light(self, option: Option) -> bool:
        """Prompts that take less than a step make no stream late. Holding one back would only multiply its time."""
        step = option.computing.estimate.step_seconds
        return self._prompt_seconds < step / 2 and option.computing.work_seconds < 4 * step

    def _cost(self, choice: Choice, option: Option) -> float:
        computing, (computer, *_), answerer = option.computing, option.placement.endpoints, option.placement.endpoint
        crossings = float(answerer.role is Role.PREFILL)
        if computer.role is Role.DECODE and choice.request.unsplit_reason is None:
            crossings += 1 if computer is answerer else 0.5  # a stand-in keeps at least this answer away from prompts
        is_mostly_new = 2 * computing.new_tokens >= choice.model.tokens
        return (
            SLOW_FIRST_TOKEN * computing.first_token_seconds / self._ttft_seconds + CROSSING * crossings * is_mostly_new
        )

    def _overdue(self, choice: Choice, options: Sequence[Option], risk: SloRisk) -> Option | None:
        """With much credit left, this is the end of a burst, which is served quickly. Otherwise it does least harm."""
        if choice.now - choice.request.arrived_at < self._overdue_seconds or self._credit <= 0:
            return None
        if 2 * self._credit < MOST_CREDIT * self._ttft_seconds:
            waste = {id(each): each.computing.repeated_seconds / self._ttft_seconds for each in options}
            return min(options, key=lambda each: risk.harm(each) + self._cost(choice, each) + waste[id(each)])
        weight = 3 * first_token_weight(choice.model)
        return min(options, key=lambda each: delay_of(choice, each) + weight * each.computing.first_token_seconds)

    def _time_left(self, choice: Choice) -> float:
        return USABLE * self._ttft_seconds - (choice.now - choice.request.arrived_at)

    def _with_first_token_timed(self, option: Option, risk: SloRisk, time_left: float) -> Option:
        """Holds the first token back until the KV lands, if the TTFT objective allows.

        Sending it early lengthens the next gap, which can make a short answer miss its TPOT objective.
        """
        if isinstance(option.placement, Split) and risk.risk_of_starting_early(option) > EARLY_RISK:
            option.placement.may_start_early = option.computing.first_token_seconds + option.handoff_seconds > time_left
        return option


def _is_spare(choice: Choice, option: Option, risk: SloRisk) -> bool:
    may_run_dry = option.computing.backlog_seconds <= choice.seconds_to_next_report and not option.room_seconds
    return may_run_dry and risk.harm(option) <= SMALL_CHANCE and risk.chance_of_pace(option) > 0
