"""Chooses the engines for one request, from the plan and the router's own view of load and health."""

import math
import random
from collections.abc import Collection, Sequence

from kvpush_common.plan import Plan
from kvpush_connector.contract import Role
from kvpush_router.affinity import Wish, calm_limit, mean_requests, preferred_decode, preferred_route
from kvpush_router.engines import Engine
from kvpush_router.routes import PLAN_GRACE_SECONDS, Route, build_routes

SECONDS_PER_OPEN_REQUEST = 0.005  # what one more request on a decode engine is taken to cost the next
WORTH_LEAVING_THE_PLAN_SECONDS = 0.02


class Busy(Exception):
    """There are engines for this request, but none can take it now."""


class Picker:
    def __init__(self, probing: bool, chance: random.Random | None = None) -> None:
        self.engines: Sequence[Engine] = ()
        self.plan: Plan | None = None
        self._probing, self._chance = probing, chance or random.Random()
        self._routes: dict[Engine, list[Route]] = {}
        self._routes_to: dict[Engine, list[Route]] = {}  # those with a weight, by decode engine
        self._shares: dict[Engine, float] = {}
        self._routes_expire = -math.inf
        # During a rollout there are several pairing keys, and some may have no prefill engine.
        self._paired: dict[object, list[Engine]] = {}  # decode engines, by pool
        self._unpaired: list[Engine] = []

    def set_engines(self, engines: Sequence[Engine]) -> None:
        self.engines, self._routes_expire = engines, -math.inf
        with_prefill = {engine.pool for engine in engines if engine.role is Role.PREFILL}
        self._paired, self._unpaired = {}, []
        for decode in (engine for engine in engines if engine.role is Role.DECODE):
            (self._paired.setdefault(decode.pool, []) if decode.pool in with_prefill else self._unpaired).append(decode)

    def idle_without_a_pair(self) -> Engine | None:
        """A decode engine that has no prefill engine, once those that have one are much busier than it."""
        if not self._unpaired or not self._paired:
            return None
        idlest = min(self._unpaired, key=lambda engine: (engine.requests, self._chance.random()))
        is_needed = all(
            mean_requests(pool) >= calm_limit([idlest]) or not any(engine.has_room() for engine in pool)
            for pool in self._paired.values()
        )
        return idlest if is_needed and idlest.has_room() else None

    def _crowded_pools(self) -> set[object]:
        if len(self._paired) < 2:
            return set()
        limit = calm_limit(min(self._paired.values(), key=mean_requests))
        return {name for name, pool in self._paired.items() if mean_requests(pool) >= limit}

    def set_plan(self, plan: Plan | None) -> None:
        self.plan, self._routes_expire = plan, -math.inf

    def routes(self, now: float) -> dict[Engine, list[Route]]:
        if now >= self._routes_expire:
            self._routes = build_routes(self.engines, self.plan, now)
            self._routes_to = {}
            for route in (route for routes in self._routes.values() for route in routes if route.weight):
                self._routes_to.setdefault(route.decode, []).append(route)
            self._shares = {decode: sum(r.weight for r in routes) for decode, routes in self._routes_to.items()}
            graces = (engine.joined_at + PLAN_GRACE_SECONDS for engine in self.engines)
            self._routes_expire = min((end for end in graces if end > now), default=math.inf)
        return self._routes

    def count_working_pairs(self, now: float) -> int:
        return sum(route.link.works(now, self._probing) for routes in self.routes(now).values() for route in routes)

    def pair_by_prefix(self, wish: Wish, now: float, needs_prefill: bool) -> Route | None:
        """None if the caches have no say, or if load or health rules their choice out."""
        prefills = self.routes(now)
        if (decode := preferred_decode(wish, self._shares, wish.tokens * needs_prefill)) is None:
            return None
        routes = [route for route in self._routes_to[decode] if route.link.works(now, self._probing)]
        if needs_prefill:
            longest = min(prefill.handoff_tokens for prefill in prefills) + wish.shared_tokens
            routes = [route for route in routes if route.prefill.has_room() and route.prefill.handoff_tokens <= longest]
        return preferred_route(wish, routes) if routes else None

    def pair(self, tokens: int, now: float, tried: Collection[Route] = ()) -> Route | None:
        """The least loaded prefill engine that has a peer. A retry was admitted already, so it needs no room."""
        routes = self.routes(now)
        suspects = {engine for route in tried for engine in (route.prefill, route.decode)}
        draw = self._chance.random
        busy, crowded = False, self._crowded_pools()
        for prefill in sorted(routes, key=lambda e: (e in suspects, e.pool in crowded, e.handoff_tokens, draw())):
            working = [route for route in routes[prefill] if route.link.works(now, self._probing)]
            # A plan may be stale, so a quarantined pair that works for us is better than none.
            working = [route for route in working if not route.is_quarantined] or working
            if tried:
                working = [route for route in working if all(route.link is not other.link for other in tried)]
                free = [route for route in working if route.decode not in suspects] or working
            else:
                free = [route for route in working if prefill.has_room() and route.decode.has_room(tokens)]
                busy = (
                    busy
                    or bool(working)
                    or (self._probing and any(r.link.is_being_checked(now) for r in routes[prefill]))
                )
            if free:
                return self._weighted(free, tokens)
        if busy:
            raise Busy
        return None

    def single(self, engines: Sequence[Engine], needs_room: bool, wish: Wish) -> Engine | None:
        """The conversation's decode engine, or the least loaded; a prefill engine only when there is no other."""
        candidates = [engine for engine in engines if engine.role is Role.DECODE] or list(engines)
        if not candidates:
            return None
        if preferred := preferred_decode(wish, {engine: self._shares.get(engine, 1e-9) for engine in candidates}, 0):
            return preferred
        free = [engine for engine in candidates if not needs_room or engine.has_room()]
        if not free:
            raise Busy
        return min(free, key=lambda engine: (engine.requests, self._chance.random()))

    def _weighted(self, routes: list[Route], tokens: int) -> Route:
        """The less loaded of two draws by weight, unless its queue costs more than another peer's slower link."""
        usual = (self.plan and self.plan.seconds_per_token) or 0.0

        def queue_seconds(route: Route) -> float:
            return SECONDS_PER_OPEN_REQUEST * route.decode.requests + usual * route.decode.handoff_tokens

        def seconds(route: Route) -> float:
            return queue_seconds(route) + route.seconds_per_token * tokens

        weights = [route.weight for route in routes]
        if not any(weights):
            return min(routes, key=lambda route: (seconds(route), self._chance.random()))
        planned = min(self._chance.choices(routes, weights, k=2), key=queue_seconds)
        quieter = [route for route in routes if queue_seconds(route) < queue_seconds(planned)]
        other = min(quieter, key=seconds, default=planned)
        return other if seconds(other) + WORTH_LEAVING_THE_PLAN_SECONDS < seconds(planned) else planned
