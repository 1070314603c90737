"""Tries a request until it is served: on a pair, on another pair, then on one engine if the policy allows."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kvpush_connector.contract import Connector
from kvpush_router.admission import Admission
from kvpush_router.affinity import Wish, wish_for
from kvpush_router.engines import Engine
from kvpush_router.errors import EngineUnreachable, HandoffFailed, Reason, Refusal
from kvpush_router.handoff import Handoff
from kvpush_router.legs import Call, Legs, Reply
from kvpush_router.metrics import Metrics
from kvpush_router.picker import Busy, Picker
from kvpush_router.prefixes import PrefixMemory
from kvpush_router.routes import Route
from kvpush_router.settings import FallbackPolicy, Settings
from kvpush_router.tries import OneEngine, Try

log = logging.getLogger(__name__)

MAX_HANDOFFS = 2
MAX_LOCAL_TRIES = 3


@dataclass
class History:
    """What has been tried for one request."""

    reason: Reason | None  # why it should not, or could not, be split
    wish: Wish
    pairs: list[Route] = field(default_factory=list)
    unreachable: list[Engine] = field(default_factory=list)

    @property
    def is_retry(self) -> bool:
        return bool(self.pairs or self.unreachable)


@dataclass
class Dispatcher:
    settings: Settings
    legs: Legs
    picker: Picker
    admission: Admission
    metrics: Metrics
    memory: PrefixMemory = field(default_factory=PrefixMemory)

    @asynccontextmanager
    async def serve(self, call: Call) -> AsyncIterator[tuple[Try, Reply]]:
        """Yields the try whose reply the client gets. Its engines are released however the block ends."""
        prefix = call.body.prefix()
        history = History(self._reason_not_to_split(call), wish_for(prefix, call.tokens, self.memory))
        if call.body.endpoint.generates:
            stays_local = history.reason is not None or self._seems_cached(history.wish)
            attempt = await self.admission.admit(lambda: self._next_try(call, history), call.body.size, stays_local)
        else:
            attempt = self._on_one_engine(call, history, Reason.UNSPLITTABLE, needs_room=False)
        while True:
            client_left = True
            self.memory.remember(prefix, attempt.engine.name)
            try:
                reply = await self._run(attempt, history)
                client_left = False
                if reply:
                    yield attempt, reply
                    return
            finally:
                attempt.close(client_left)
            attempt = self._next_try(call, history)

    def _reason_not_to_split(self, call: Call) -> Reason | None:
        if not call.body.endpoint.generates or not call.body.can_split():
            return Reason.UNSPLITTABLE
        return Reason.SHORT_PROMPT if call.tokens < self.settings.min_remote_prefill_tokens else None

    def _seems_cached(self, wish: Wish) -> bool:
        """The guess can afford to be generous, since decode checks it against its cache."""
        return bool(wish.shared_tokens) and wish.new_tokens < 2 * self.settings.min_remote_prefill_tokens

    def _next_try(self, call: Call, history: History) -> Try:
        fleet = self.legs.fleet
        wants_split = history.reason is None or history.reason.is_fallback
        if wants_split and len(history.pairs) < MAX_HANDOFFS and not history.unreachable:
            may_fall_back = self.settings.fallback_policy is FallbackPolicy.LOCAL and not history.is_retry
            if may_fall_back and (spare := self.picker.idle_without_a_pair()):
                return OneEngine(call, spare, self.legs, self.admission.wake, Reason.NO_PAIR)
            if handoff := self._on_a_pair(call, history):
                return handoff
            if not fleet.settled and not history.is_retry:
                raise Busy  # an engine has just joined, and is being asked who it is
        reason = history.reason or Reason.NO_PAIR
        if wants_split and self.settings.fallback_policy is FallbackPolicy.FAIL:
            raise Refusal(503, f"The request could not be split ({reason}), and the fallback policy is Fail.")
        return self._on_one_engine(call, history, reason, needs_room=not history.is_retry)

    def _on_a_pair(self, call: Call, history: History) -> Handoff | None:
        now, wish, threshold = time.monotonic(), history.wish, self.settings.min_remote_prefill_tokens
        is_cached = self._seems_cached(wish) and not history.is_retry
        pair = None if history.is_retry else self.picker.pair_by_prefix(wish, now, needs_prefill=not is_cached)
        if pair is None and (pair := self.picker.pair(call.tokens, now, history.pairs)) is None:
            return None
        can_check = pair.decode.connector is Connector.KV_PUSH and pair.decode.identity is not None
        local_below = threshold if is_cached and can_check else 0
        return Handoff(call, pair, self.legs, self.settings, self.metrics, self.admission.wake, local_below)

    def _on_one_engine(self, call: Call, history: History, reason: Reason, needs_room: bool) -> Try:
        engines = [engine for engine in self.legs.fleet.usable if engine not in history.unreachable]
        if call.stored_response:
            engines = [e for e in engines if call.stored_response.startswith(f"resp_{e.tag}")] or engines
        engine = (
            self.picker.single(engines, needs_room, history.wish)
            if len(history.unreachable) < MAX_LOCAL_TRIES
            else None
        )
        if engine is None and needs_room and not self.legs.fleet.settled:
            raise Busy  # the last engine has left, and its successor is being asked who it is
        if engine is None:
            raise Refusal(503, "No engine is ready to serve this request.")
        return OneEngine(call, engine, self.legs, self.admission.wake, reason)

    async def _run(self, attempt: Try, history: History) -> Reply | None:
        """None when the request should be tried again."""
        context = {"request_id": attempt.call.client_id, "engine_request_id": attempt.id, "engine": attempt.engine.name}
        try:
            reply = await attempt.run()
        except EngineUnreachable as error:
            log.warning("engine unreachable", extra=context | {"error": str(error)})
            history.unreachable.append(attempt.engine)
            return None
        except HandoffFailed as failure:
            assert isinstance(attempt, Handoff)
            prefill = attempt.pair.prefill
            log.warning("handoff failed", extra=context | {"prefill": prefill.name, "reason": failure.reason})
            attempt.link.failed(time.monotonic())
            history.reason = failure.reason
            history.pairs.append(attempt.pair)
            return None
        if isinstance(attempt, OneEngine) and attempt.call.body.endpoint.generates:
            self.metrics.served_alone(attempt.reason).inc()
            if reply.failed:  # it fails everywhere, so the fault is the request's and not the pairs'
                for pair in history.pairs:
                    pair.link.pardon()
        return reply
