"""A benchmark's figures."""

from dataclasses import dataclass, field

import msgspec
from pydantic.alias_generators import to_camel

from kvpush_capacity.bench.protocol import System
from kvpush_capacity.bench.results import Comparison, Repeats, Spread
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.rate_search import GOOD_SHARE
from kvpush_capacity.traces.load import Load
from kvpush_common.text import plain_text
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference


@dataclass(frozen=True)
class Figures:
    """One system's. The times and the share that was split are from each repeat's highest trial that passed."""

    good_rate: Spread
    tokens_per_gpu_hour: Spread  # of prompts and answers, at that rate
    answer_tokens_per_gpu_hour: Spread
    median_ttft_ms: Spread | None
    p90_ttft_ms: Spread | None
    median_tpot_ms: Spread | None
    p90_tpot_ms: Spread | None
    split: Spread | None


@dataclass
class Report:
    inference: Inference
    engines: dict[Role, int]
    gpus: int
    endpoints: int
    cache_tokens: int  # of all endpoints
    load: Load
    objectives: Objectives
    seconds: int  # of each trial
    may_have_users: bool
    repeats: Repeats = field(default_factory=dict)
    prompt_scale: float = 1  # the engines' count of tokens over the load's, if that is far off
    stopped: str = ""  # why it ended early

    @property
    def method(self) -> str:
        return (
            f"{self.inference.name} has {self.engines[Role.PREFILL]} prefill and {self.engines[Role.DECODE]} decode"
            f" engines, on {self.gpus} GPUs. The load is {plain_text(str(self.load))} A rate is good if, in a trial of"
            f" {self.seconds} s, {GOOD_SHARE:.0%} of the requests get {self.objectives}."
        )

    def good_rates(self, system: System) -> list[float]:
        return [each.search.good_rate for each in self.repeats[system]]

    def compare(self, system: System, other: System) -> Comparison | None:
        return Comparison.of(self.good_rates(system), self.good_rates(other))

    def figures(self, system: System) -> Figures:
        rate, best = Spread.of(self.good_rates(system)), [each.best for each in self.repeats[system] if each.best]
        assert rate
        tokens = self.prompt_scale * self.load.prompt_tokens + self.load.answer_tokens, self.load.answer_tokens
        of_trials = "median_ttft_ms", "p90_ttft_ms", "median_tpot_ms", "p90_tpot_ms", "split"
        return Figures(
            rate,
            rate.times(3600 * tokens[0] / self.gpus),
            rate.times(3600 * tokens[1] / self.gpus),
            *(Spread.of([getattr(trial, name) for trial in best]) for name in of_trials),
        )


def as_json(report: Report) -> dict[str, object]:
    def system(it: System) -> dict[str, object]:
        against = None if it is System.UNSPLIT else report.compare(it, System.UNSPLIT)
        return {
            **_plain(report.figures(it)),
            "vsUnsplit": against and {**_plain(against), "isNoise": against.is_noise},
            "repeats": [
                {"goodRate": each.search.good_rate, "trials": list(map(_plain, each.trials))}
                for each in report.repeats[it]
            ],
        }

    return {
        "name": report.inference.name,
        "gpus": report.gpus,
        "load": str(report.load),
        "objectives": report.objectives.as_spec,
        "trialSeconds": report.seconds,
        "systems": {each.name.lower(): system(each) for each in report.repeats},
    }


def _plain(figures: object) -> dict[str, object]:
    return {to_camel(name): value for name, value in msgspec.to_builtins(figures).items()}
