"""A simulated operator around the real autoscaler. Engines take a while to start, and drain before they stop."""

from functools import partial

import msgspec

from kvpush_capacity.simulator.engine import Engine
from kvpush_capacity.simulator.fleet import Fleet
from kvpush_connector.contract import Role
from kvpush_lab.flaps import Change
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import AutoscalingStatus
from kvpush_operator.autoscaling.autoscaler import PERIOD_SECONDS, Autoscaler, Engines
from kvpush_operator.autoscaling.samples import Readings


class Operator:
    def __init__(self, spec: Spec, fleet: Fleet, start_seconds: float) -> None:
        self.engine_seconds = 0.0  # from each engine's creation until it has drained
        self.changes: list[Change] = []
        self.status = AutoscalingStatus()
        self._spec, self._fleet, self._start_seconds = spec, fleet, start_seconds
        self._starting, self._draining = {role: list[object]() for role in Role}, list[Engine]()
        self._autoscaler = Autoscaler(fleet.events.now)
        fleet.events.after(0, self._round)

    def count(self, role: Role) -> int:
        return len(self._fleet.engines[role]) + len(self._starting[role])

    def existing(self, role: Role) -> int:
        return self.count(role) + sum(engine.identity.role is role for engine in self._draining)

    def _round(self) -> None:
        fleet, now = self._fleet, self._fleet.events.now
        self._draining = [engine for engine in self._draining if engine.jobs]
        readings = Readings(
            {str(number): router.scheduler.demand.report(now) for number, router in enumerate(fleet.routers)},
            {
                r: [msgspec.structs.replace(each.identity, load=each.report()) for each in fleet.engines[r]]
                for r in Role
            },
        )
        counts, existing = ({role: of(role) for role in Role} for of in (self.count, self.existing))
        engines = Engines(counts, existing, self._start_seconds)
        self.status = self._autoscaler.decide(self._spec, self.status, engines, readings, now).status
        for role in Role:
            if (wanted := getattr(self.status, role) or counts[role]) != counts[role]:
                self.changes.append(Change(now, role, counts[role], wanted))
                self._scale(role, wanted)
        self.engine_seconds += PERIOD_SECONDS * sum(map(self.existing, Role))
        fleet.events.after(PERIOD_SECONDS, self._round)

    def _scale(self, role: Role, wanted: int) -> None:
        while self.count(role) < wanted:
            self._starting[role].append(pod := object())
            self._fleet.events.after(self._start_seconds, partial(self._started, role, pod))
        while self.count(role) > wanted:
            if self._starting[role]:
                self._starting[role].pop()
            else:
                self._draining.append(self._fleet.drain(role))

    def _started(self, role: Role, pod: object) -> None:
        if pod in self._starting[role]:
            self._starting[role].remove(pod)
            self._fleet.add(role)
