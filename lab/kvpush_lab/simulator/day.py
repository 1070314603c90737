"""A day-shaped load, and how a fleet with the real autoscaler serves it."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.simulator.fleet import Fleet, System
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_lab.flaps import Change
from kvpush_lab.hardware.profiles import PACED
from kvpush_lab.simulator.operator import Operator
from kvpush_operator.api.spec import Spec

NIGHT = 0.15  # of the peak's rate
WOBBLES = ((5, 0.04), (11, 0.02))  # how many times a day each comes, and its size


@dataclass(frozen=True)
class Day:
    """The rate rises from the night's to a peak and falls again, with some wobble. Requests come at random."""

    seconds: float
    peak_per_second: float
    seed: int = 1

    def rates(self) -> NDArray[np.float64]:
        """One for each second."""
        chance, turns = random.Random(self.seed), 2 * math.pi * np.arange(self.seconds) / self.seconds
        wobble = sum(size * np.sin(times * turns + chance.uniform(0, 2 * math.pi)) for times, size in WOBBLES)
        shape = (NIGHT + (1 - NIGHT) * (1 - np.cos(turns)) / 2) * (1 + wobble)
        return np.asarray(self.peak_per_second * shape / shape.max())


def arrivals(rates: Sequence[float], lengths: Sequence[TracedRequest], seed: int) -> Iterator[TracedRequest]:
    """Makes a Poisson stream with a rate for each second. Each request is as long as one drawn from `lengths`."""
    chance = random.Random(seed)
    for second, rate in enumerate(rates):
        at = chance.expovariate(rate)
        while at < 1:
            yield replace(chance.choice(lengths), at=second + at, spans=())
            at += chance.expovariate(rate)


@dataclass(frozen=True)
class Scaled:
    requests: int
    met: float
    failed: int
    mean_engines: float
    changes: list[Change]


def autoscaled_spec(objectives: Objectives, most_engines: int) -> Spec:
    role = {"autoscaling": {"maxReplicas": most_engines}}
    aims = objectives.as_spec
    required = {"model": {"uri": "pvc://models/paced"}, "engine": {"image": "vllm"}}
    return Spec.model_validate(required | {"prefill": role, "decode": role, "objectives": aims})


def serve_autoscaled(spec: Spec, first: System, trace: Iterator[TracedRequest], start_seconds: float) -> Scaled:
    fleet, objectives, counts = Fleet(first, PACED), first.objectives or Objectives(), [0, 0, 0]
    operator = Operator(spec, fleet, start_seconds)

    def count(_: int, served: Served) -> None:
        for place, holds in enumerate((True, objectives.are_met(served), served == Served())):
            counts[place] += holds

    fleet.replay(trace, count)
    requests, met, failed = counts
    return Scaled(requests, met / requests, failed, operator.engine_seconds / fleet.events.now, operator.changes)
