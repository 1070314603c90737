"""Decides which engines need a restart for something that nothing else can mend. `pairing_round` runs it.

A restart costs a model's load on all of the engine's GPUs, so a small harm is left alone.

- **Quarantine.** Blocks stay there until there is proof that their peer cannot write, and a lost node may never give
  any. Ending the engine's own process is the one other safe way to free them.
- **Peer slots.** NIXL never frees the slot of a peer that has gone, and an engine that has none left can meet no more.
- **Weights.** An engine that began to load before the resource's commit was known may have another, and cannot pair.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self

from kvpush_common import labels
from kvpush_common.plan import BROKEN_STATES, Plan
from kvpush_connector.contract import COMMIT, PEER_SLOTS_METRIC, QUARANTINED_BLOCKS_METRIC, Identity
from kvpush_connector.pair_rules import WORN_PEER_SLOTS, peer_slots
from kvpush_operator.api.profiles import Backend
from kvpush_operator.api.spec import Spec
from kvpush_operator.engines import Engine
from kvpush_operator.plan.observed import Observed

HARMFUL_QUARANTINE = 0.1  # of an endpoint's cache
WORTH_FREEING_SLOTS = 32  # with fewer that are not in use, a restarted engine would soon be worn again
GAUGE = re.compile(rf"^({QUARANTINED_BLOCKS_METRIC}|{PEER_SLOTS_METRIC})(?:\{{[^}}\n]*\}})? (\d{{1,9}})", re.MULTILINE)


class Harm(StrEnum):
    """The values are the reasons of the Events."""

    QUARANTINE = "QuarantineRestart"
    PEER_SLOTS = "PeerSlotsRestart"
    WEIGHTS = "WeightsRestart"


CAUSES: dict[str, str] = {
    Harm.QUARANTINE: "has held over a tenth of its KV cache for a silent peer, for recovery.quarantineSeconds",
    Harm.PEER_SLOTS: "has spent most of NIXL's peer slots on engines that have gone",
    Harm.WEIGHTS: "has loaded another commit than the resource began with",
}


@dataclass(frozen=True)
class DueRestart:
    harm: Harm
    may_restart: bool


class Gauges(NamedTuple):
    """Those of one endpoint's metrics that show a harm."""

    quarantined_blocks: int = 0
    peer_slots: int = 0

    @classmethod
    def parse(cls, page: str) -> Self:
        found = dict(GAUGE.findall(page))
        return cls(int(found.get(QUARANTINED_BLOCKS_METRIC, 0)), int(found.get(PEER_SLOTS_METRIC, 0)))


class RepairPlanner:
    """Follows one resource's engines."""

    def __init__(self) -> None:
        self._gauges: dict[tuple[str, str], Gauges] = {}  # by an engine's run and an endpoint's name
        self._quarantined_since: dict[str, float] = {}  # by run

    def due(
        self, spec: Spec, observed: Observed, gauges: Mapping[str, Gauges], plan: Plan, now: float
    ) -> dict[str, DueRestart]:
        """The result is by an engine's run, so that it cannot be taken for its successor. `now` is monotonic."""
        serving = observed.serving_engines
        harms = self.harms(spec, serving, observed.identities, gauges, plan, now)
        return {
            engine.run: DueRestart(harm, self.may_restart(spec, serving, engine, harm, plan))
            for engine in serving
            if (harm := harms.get(engine.name))
        }

    def harms(
        self,
        spec: Spec,
        serving: Sequence[Engine],
        identities: Mapping[str, Identity],
        gauges: Mapping[str, Gauges],
        plan: Plan,
        now: float,
    ) -> dict[str, Harm]:
        """Takes each endpoint's gauges, and keeps the last where they are missing. The result is by engine name."""
        self._gauges = {
            (engine.run, each.name): gauges.get(each.name, self._gauges.get((engine.run, each.name), Gauges()))
            for engine in serving
            for each in engine.endpoints
        }
        harmed = (each for each in serving if self._is_short_of_blocks(each, identities.get(each.run)))
        self._quarantined_since = {each.run: self._quarantined_since.get(each.run, now) for each in harmed}
        in_use, found = _slots_in_use(serving, plan), dict[str, Harm]()
        for engine in serving:
            loaded = identity.commit if (identity := identities.get(engine.run)) else None
            if loaded and engine.pods[0].annotation(labels.COMMIT_ANNOTATION, COMMIT) not in ("", loaded):
                found[engine.name] = Harm.WEIGHTS
            elif now - self._quarantined_since.get(engine.run, now) >= spec.recovery.quarantine_seconds:
                found[engine.name] = Harm.QUARANTINE
            elif spec.backend is Backend.LIBFABRIC and any(
                own.peer_slots >= max(WORN_PEER_SLOTS, in_use[endpoint] + WORTH_FREEING_SLOTS)
                for endpoint, own in self._gauges_of(engine).items()
            ):
                found[engine.name] = Harm.PEER_SLOTS
        return found

    def may_restart(self, spec: Spec, serving: Sequence[Engine], engine: Engine, harm: Harm, plan: Plan) -> bool:
        """Whether the model goes on serving without it, or it is in no pair that works anyway."""
        others, own = [other for other in serving if other.uid != engine.uid], {each.name for each in engine.endpoints}
        states = (planned.state for pair, planned in plan.pairs().items() if not own.isdisjoint(pair))
        is_useless = harm is Harm.WEIGHTS or (harm is Harm.PEER_SLOTS and all(it in BROKEN_STATES for it in states))
        return any(
            spec.router.fallback_policy == "Local" or is_useless or other.role is engine.role for other in others
        )

    def _gauges_of(self, engine: Engine) -> dict[str, Gauges]:
        return {each.name: self._gauges[engine.run, each.name] for each in engine.endpoints}

    def _is_short_of_blocks(self, engine: Engine, identity: Identity | None) -> bool:
        """Any block counts, if the size of its cache is unknown."""
        blocks = max((each.quarantined_blocks for each in self._gauges_of(engine).values()), default=0)
        if identity and identity.layout and identity.kv_cache_tokens:
            return blocks * identity.layout.block_tokens >= HARMFUL_QUARANTINE * identity.kv_cache_tokens
        return blocks > 0


def _slots_in_use(serving: Sequence[Engine], plan: Plan) -> Counter[str]:
    """Estimates how many slots each endpoint needs for the peers that it has now."""
    endpoints = {str(each.name): each for engine in serving for each in engine.endpoints}
    slots = Counter[str]()
    for pair in (pair for pair in plan.pairs() if endpoints.keys() >= set(pair)):
        prefill, decode = (endpoints[name] for name in pair)
        slots.update(dict.fromkeys(pair, peer_slots(prefill.ranks, prefill.stages, decode.ranks)))
    return slots
