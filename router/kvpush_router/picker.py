"""Chooses the engines for one request, from the plan's weights and the router's own view of load and health."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kvpush_common.plan import Plan
from kvpush_connector.contract import Role
from kvpush_router.engines import Engine


@dataclass(frozen=True)
class Pair:
    prefill: Engine
    decode: Engine


class Busy(Exception):
    """There are engines for this request, but none has room now."""


class Picker:
    def __init__(self, chance: random.Random | None = None) -> None:
        self.plan: Plan | None = None
        self._chance = chance or random.Random()

    def pair(self, engines: Sequence[Engine], tokens: int, now: float, tried: Collection[Pair] = ()) -> Pair | None:
        """The least loaded prefill engine that has a peer. A retry was admitted already, so it needs no room."""
        prefills = [engine for engine in engines if engine.role is Role.PREFILL]
        decodes = [engine for engine in engines if engine.role is Role.DECODE]
        suspects = {engine for pair in tried for engine in (pair.prefill, pair.decode)}
        self._chance.shuffle(prefills)
        busy = False
        for prefill in sorted(prefills, key=lambda engine: (engine in suspects, engine.handoff_tokens)):
            peers = [
                decode
                for decode in decodes
                if prefill.can_push_to(decode)
                and prefill.link(decode).resting_until <= now
                and Pair(prefill, decode) not in tried
            ]
            if tried:
                free = [decode for decode in peers if decode not in suspects] or peers
            else:
                free = [decode for decode in peers if prefill.has_room() and decode.has_room(tokens)]
            if free:
                return Pair(prefill, self._weighted(prefill, free))
            busy = busy or bool(peers)
        if busy:
            raise Busy
        return None

    def single(self, engines: Sequence[Engine], needs_room: bool) -> Engine | None:
        """The least loaded decode engine; a prefill engine only when there is no other."""
        candidates = [engine for engine in engines if engine.role is Role.DECODE] or list(engines)
        if not candidates:
            return None
        free = [engine for engine in candidates if not needs_room or engine.has_room()]
        if not free:
            raise Busy
        return min(free, key=lambda engine: (engine.requests, self._chance.random()))

    def _weighted(self, prefill: Engine, decodes: list[Engine]) -> Engine:
        """The less loaded of two draws by weight: an idle fleet follows the plan exactly, and a busy one stays even."""
        planned = self.plan.weights.get(prefill.name, {}) if self.plan else {}
        newcomer = 1 / max(len(planned), 1)
        weights = [planned.get(decode.name, newcomer) for decode in decodes]
        draws = self._chance.choices(decodes, weights if any(weights) else None, k=2)
        return min(draws, key=lambda engine: engine.requests)
