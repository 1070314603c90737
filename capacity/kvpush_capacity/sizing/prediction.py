"""Predicts one layout's highest good rate, by running trials through the real scheduler in the simulator."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.rate_search import RateSearch
from kvpush_capacity.simulator.fleet import Fleet, System
from kvpush_capacity.sizing.kinds import Kind
from kvpush_capacity.traces.load import Load
from kvpush_capacity.trial import Trial, draw_trial, least_seconds
from kvpush_connector.contract import Role
from kvpush_router.settings import Roles

STEP, PRECISION, MOST_STEPS = 1.3, 1.15, 8
# A rate is judged on trials from several parts of the load, until there were enough requests, or too many steps.
ENOUGH_REQUESTS, MOST_ENDPOINT_SECONDS = 1500, 900
SHORTEST_SECONDS, USUAL_SECONDS = 20, 60
POLL_SHARE, LONGEST_POLL_SECONDS = 1 / 8, 1.5  # between load reports. The first is of the first token's objective
FULL_CACHE, MUCH_RECOMPUTED = 0.9, 1.5


class Limit(StrEnum):
    FIRST_TOKEN = "prompts wait, so first tokens are late"
    TOKENS = "steps grow too slow for the time per token"
    CACHE = "the caches are full"


@dataclass(frozen=True)
class Layout:
    prefill: Kind
    prefills: int  # none if it is not split
    decode: Kind
    decodes: int

    @property
    def engines(self) -> int:
        return self.prefills + self.decodes

    @property
    def gpus(self) -> int:
        return self.prefills * self.prefill.gpus + self.decodes * self.decode.gpus

    @property
    def endpoints(self) -> int:
        return self.prefills * self.prefill.endpoints + self.decodes * self.decode.endpoints

    def __str__(self) -> str:
        if not self.prefills:
            return f"{self.decodes} unsplit at TP{self.decode.tensor}"
        return f"{self.prefills} prefill at TP{self.prefill.tensor}, {self.decodes} decode at TP{self.decode.tensor}"


@dataclass(frozen=True)
class Prediction:
    layout: Layout
    rate: float
    limit: Limit  # that fails it at a higher rate
    simulated: Layout  # itself, or a smaller one of the same proportions


@dataclass(frozen=True)
class Predictor:
    load: Load
    objectives: Objectives
    roles: Roles

    def seconds(self, rate: float) -> float:
        """A large trial is shortened, by at most half, or sizing would take minutes."""
        least = least_seconds(self.load, self.objectives)
        return max(least / 2, SHORTEST_SECONDS, min(max(least, USUAL_SECONDS), ENOUGH_REQUESTS / rate))

    def predict(self, layout: Layout, guess: float) -> Prediction:
        search, limit, seconds = RateSearch(guess, STEP, PRECISION, MOST_STEPS), Limit.FIRST_TOKEN, self.seconds(guess)
        count = min(ENOUGH_REQUESTS / (guess * seconds), MOST_ENDPOINT_SECONDS / (layout.endpoints * seconds))
        while rate := search.next_rate:
            trials = (draw_trial(self.load, self.objectives, rate, seconds, n) for n in range(max(1, round(count))))
            results = sum(
                (self._run(layout, trial, seed) for seed, trial in enumerate(trials)), Counter[Limit | None]()
            )
            search.note(rate, results[None] / results.total())
            if search.failed and search.failed.rate == rate:
                limit = max(Limit, key=results.__getitem__)
        return Prediction(layout, search.good_rate, limit, layout)

    def _run(self, layout: Layout, trial: Trial, seed: int) -> Counter[Limit | None]:
        """Counts the requests by why they missed. Those that met the objectives are under None."""
        counts = layout.prefills * layout.prefill.endpoints, layout.decodes * layout.decode.endpoints
        poll_seconds = min(LONGEST_POLL_SECONDS, POLL_SHARE * self.objectives.ttft_seconds)
        fleet = Fleet(
            System(*counts, self.objectives, roles=self.roles, least_poll_seconds=poll_seconds),
            layout.decode.hardware,
            seed,
            layout.prefill.hardware,
        )
        engines, served = [each for role in Role for each in fleet.engines[role]], [Served()] * len(trial.requests)
        fleet.replay(trial.history_for(len(engines)), lambda *_: None)
        computed = -sum(each.computed_tokens for each in engines)
        fleet.replay(trial.requests, served.__setitem__, trial.seconds)
        computed += sum(each.computed_tokens for each in engines)
        is_full = fmean(each.cache.used / each.cache.capacity for each in fleet.engines[Role.DECODE]) > FULL_CACHE
        is_full |= self.load.new_tokens < self.load.prompt_tokens / 2 and computed > MUCH_RECOMPUTED * trial.new_tokens

        def why(it: Served) -> Limit | None:
            if self.objectives.are_met(it):
                return None
            return (
                Limit.CACHE
                if is_full
                else Limit.FIRST_TOKEN
                if it.ttft > self.objectives.ttft_seconds
                else Limit.TOKENS
            )

        return Counter(why(served[place]) for place in trial.counted)
