"""One try at serving a request on a pair: both legs, their deadlines, and letting go of both engines."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec

from kvpush_common import router_contract
from kvpush_connector.contract import Connector, Progress, PushKind
from kvpush_router.engines import Load
from kvpush_router.errors import EngineUnreachable, HandoffFailed, Reason
from kvpush_router.legs import Call, Legs, Reply
from kvpush_router.metrics import Metrics
from kvpush_router.routes import Route
from kvpush_router.settings import Settings
from kvpush_router.tries import Try, in_background

# Far slower than any GPU or link in use: a deadline is there to end a hang, never to hurry a slow engine.
PREFILL_SECONDS_PER_TOKEN = 0.005
TRANSFER_SECONDS_PER_TOKEN = 0.001
FIRST_CONTACT_FACTOR = 3  # a new pair must shake hands in both directions
STOCK_LINGER_SECONDS = 2
FIRST_QUESTION_SECONDS = 0.015
LAST_CHANCE_SECONDS = 0.25
COORDINATES = ("remote_engine_id", "remote_host", "remote_port", "tp_size", "pp_size")


class PrefillAnswer(msgspec.Struct):
    kv_transfer_params: dict[str, Any]
    usage: dict[str, Any] | None = None


class PrefillRefused(Exception):
    """A 4xx from prefill: the client's own error, which it gets as it is."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class Handoff(Try):
    def __init__(
        self,
        call: Call,
        pair: Route,
        legs: Legs,
        settings: Settings,
        metrics: Metrics,
        on_room: Callable[[], None],
        local_below: int = 0,
    ) -> None:
        """With `local_below`, decode is asked first, and serves alone if it has fewer tokens than that to compute."""
        super().__init__(call, pair.decode, legs, on_room)
        self.pair, self.link, self._settings, self._metrics = pair, pair.link, settings, metrics
        self._local_below, self._is_local = local_below, False
        self._prefill_load: Load | None = None
        if not local_below:
            self._reserve_for_the_prompt()
        self._prefill: asyncio.Task[PrefillAnswer] | None = None
        self._decode: asyncio.Task[Reply] | None = None
        self._deadline = 0.0
        self._prefilled_at: float | None = None

    @property
    def headers(self) -> dict[str, str]:
        if self._is_local:
            return {"X-KVPush-Served": Reason.CACHED_PREFIX.header, **super().headers}
        return {"X-KVPush-Served": "split", "X-KVPush-Prefill": self.pair.prefill.name, **super().headers}

    async def run(self) -> Reply:
        try:
            reply = await self._first_reply()
        except HandoffFailed as failure:
            self._metrics.count_handoff(self.pair, failure.reason, self.call.is_probe)
            if self.pair.prefill.identity is None:
                self.pair.prefill.coordinates = None  # it may have restarted
            raise
        self._end_handoff()
        if self._is_local:
            self._metrics.served_alone(Reason.CACHED_PREFIX).inc()
        elif reply.status < 400:
            self._record_success(reply)
        return reply

    async def finish_quietly(self) -> None:
        """Lets a probe's legs end by themselves, so that neither engine counts an abort."""
        assert self.reply and self.reply.rest and self._prefill
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            await asyncio.wait_for(self.reply.rest.read(), self._settings.handoff_seconds)
        await asyncio.wait([self._prefill], timeout=self._settings.handoff_seconds)

    async def prefill_usage(self) -> dict[str, Any] | None:
        if self._prefill is None:
            return None
        await asyncio.wait([self._prefill], timeout=self._settings.handoff_seconds)
        return self._prefill.result().usage if _succeeded(self._prefill) else None

    def close(self, client_left: bool) -> None:
        if client_left and self.engine.connector is Connector.NIXL_PUSH and self._decode and not self._decode.done():
            in_background(self._linger())
        else:
            self._let_go()

    async def _first_reply(self) -> Reply:
        try:
            self.reply = await self._run_legs()
        except PrefillRefused as refused:
            self.reply = refused.reply
        except EngineUnreachable as error:
            raise HandoffFailed(Reason.DECODE_UNREACHABLE) from error
        if self.reply.failed:
            raise HandoffFailed(Reason.DECODE_ERROR)
        return self.reply

    def _record_success(self, reply: Reply) -> None:
        now, link, kind = time.monotonic(), self.link, PushKind.of(self.call.tokens, self.link.has_met)
        self._metrics.count_handoff(self.pair, router_contract.OK, self.call.is_probe)
        if self.engine.connector is not Connector.KV_PUSH and reply.rest and self._prefilled_at:
            self._metrics.time_transfer(self.pair, kind, self.call.tokens, now - self._prefilled_at)
        link.has_met = True
        if kind is PushKind.LARGE and (reply.rest or self.engine.connector is Connector.KV_PUSH):
            link.measured_at = now
        if not self._settings.probes_per_minute:
            link.pardon()

    async def _run_legs(self) -> Reply:
        prefill = self.pair.prefill
        if self._local_below:
            self._decode = self._send_decode(self._coordinates() | {"local_below": self._local_below})
            if await self._decode_keeps_it(self._decode):
                self._is_local = True
                return await self._decode
            self._reserve_for_the_prompt()
        allowance = self._settings.handoff_seconds + PREFILL_SECONDS_PER_TOKEN * prefill.handoff_tokens
        self._deadline = time.monotonic() + allowance
        self._prefill = asyncio.create_task(self._send_prefill())
        if not self._decode and prefill.coordinates and prefill.connector is not Connector.NIXL_PULL:
            self._decode = self._send_decode(self._coordinates())

        legs: list[asyncio.Task[Any]] = [leg for leg in (self._prefill, self._decode) if leg]
        await self._await_prefill(legs, allowance)
        if self._decode and self._decode.done() and not self._prefill.done():
            return self._decode.result()
        if not self._prefill.done():
            raise HandoffFailed(Reason.PREFILL_TIMEOUT)
        params = self._prefill.result().kv_transfer_params
        self._decode = self._decode or self._send_decode(params)
        return await self._await_transfer(self._decode)

    async def _await_prefill(self, legs: list[asyncio.Task[Any]], allowance: float) -> None:
        """Returns when either leg has ended, or when prefill is overdue and cannot show that it is at work."""
        give_up_at = self._deadline + self._settings.queue_seconds
        while not (await asyncio.wait(legs, timeout=allowance, return_when=asyncio.FIRST_COMPLETED))[0]:
            progress = await self.legs.progress(self.pair.prefill, self.id)
            if progress not in (Progress.PREFILLING, Progress.QUEUED) or time.monotonic() > give_up_at:
                # Its answer may be on its way just now.
                await asyncio.wait(legs, timeout=LAST_CHANCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                return
            allowance = self._settings.handoff_seconds

    async def _decode_keeps_it(self, decode: asyncio.Task[Reply]) -> bool:
        """Only decode knows its cache. A wrong guess so costs a short delay, and never a long prefill there."""
        pause, unknown_until = FIRST_QUESTION_SECONDS, time.monotonic() + self._settings.handoff_seconds
        while not (await asyncio.wait([decode], timeout=pause))[0]:
            progress = await self.legs.progress(self.engine, self.id)
            if progress is Progress.GENERATING or decode.done():
                break
            if progress is Progress.WAITING or time.monotonic() > unknown_until:
                return False
            pause = min(2 * pause, 0.25)
        return True

    def _coordinates(self) -> dict[str, Any]:
        return {"do_remote_prefill": True, **(self.pair.prefill.coordinates or {}), "remote_request_id": self.id}

    def _reserve_for_the_prompt(self) -> None:
        self._prefill_load = Load(self.pair.prefill, self.call.tokens)
        self.load.set_handoff_tokens(self.call.tokens)

    def _end_prefill(self) -> None:
        if self._prefill_load:
            self._prefill_load.end()

    async def _send_prefill(self) -> PrefillAnswer:
        prefill = self.pair.prefill
        body = self.call.body.for_prefill(self.id, {"do_remote_decode": True, "handoff_id": self.id})
        try:
            reply = await self.legs.send(prefill, self.call, self.id, body)
        except EngineUnreachable as error:
            raise HandoffFailed(Reason.PREFILL_UNREACHABLE) from error
        finally:
            self._end_prefill()
            self.on_room()
        self._prefilled_at = time.monotonic()
        reply.close()
        if 400 <= reply.status < 500:
            raise PrefillRefused(reply)
        try:
            answer = msgspec.json.decode(reply.head, type=PrefillAnswer)
        except msgspec.DecodeError as error:  # an error, or an answer with no transfer in it
            raise HandoffFailed(Reason.PREFILL_ERROR) from error
        if prefill.identity is None and answer.kv_transfer_params.get("transfer_mode") == "push":
            prefill.coordinates = {name: answer.kv_transfer_params.get(name) for name in COORDINATES}
        return answer

    def _send_decode(self, params: dict[str, Any]) -> asyncio.Task[Reply]:
        params = params | {"handoff_id": self.id}
        if not self._local_below:  # or decode would report every token that it received as a cache hit
            params.setdefault("remote_prefill_cached_tokens", 0)
        body = self.call.body.for_answer(self.id, params)
        return asyncio.create_task(self.legs.send(self.engine, self.call, self.id, body))

    async def _await_transfer(self, decode: asyncio.Task[Reply]) -> Reply:
        """Prefill's 200 is no proof of delivery. A whole answer shows nothing until its end, so decode is asked."""
        fixed = self._settings.handoff_seconds * (1 if self.link.has_met else FIRST_CONTACT_FACTOR)
        allowance = fixed + TRANSFER_SECONDS_PER_TOKEN * self.engine.handoff_tokens
        if not self.call.body.value("stream"):
            self._end_handoff()
        if self.engine.identity is None and not self.call.body.value("stream"):
            return await decode  # a plain vLLM cannot be asked
        queued_until, before = time.monotonic() + self._settings.queue_seconds, None
        while not (await asyncio.wait([decode], timeout=allowance))[0]:
            progress = await self.legs.progress(self.engine, self.id)
            if progress is Progress.GENERATING or decode.done():
                break
            if progress is Progress.RECEIVING:  # however long it takes, while it moves
                queued_until, before = time.monotonic() + self._settings.queue_seconds, None
                allowance = self._settings.handoff_seconds
                continue
            # A write gets a whole allowance once decode has found room; an unknown request may have just finished.
            may_wait = Progress.QUEUED in (before, progress) or (progress is Progress.UNKNOWN and before is None)
            if not may_wait or time.monotonic() > queued_until:
                raise HandoffFailed(Reason.TRANSFER_TIMEOUT)
            before = progress
        return await decode

    def _end_handoff(self) -> None:
        self.load.set_handoff_tokens(0)
        self.on_room()

    async def _linger(self) -> None:
        """Stock push frees decode's blocks only when the write lands, so the write must be allowed to happen."""
        assert self._prefill and self._decode
        with contextlib.ExitStack() as finish:
            finish.callback(self._let_go)
            await asyncio.wait([self._prefill], timeout=max(0, self._deadline - time.monotonic()))
            await asyncio.wait([self._decode], timeout=STOCK_LINGER_SECONDS)

    def _let_go(self) -> None:
        delivered = self.reply and self.reply.status < 400 and not self.reply.failed
        if self._prefill and not delivered and self.engine.connector is Connector.KV_PUSH:
            # Decode releases prefill too, but only if it ever saw the request. Failing both, a lease does.
            in_background(self.legs.release(self.pair.prefill, self.id))
        if self._prefill and delivered and not self._prefill.done():
            # Its answer is about to come, and hanging up would cost the connection.
            patience = asyncio.get_running_loop().call_later(self._settings.handoff_seconds, self._prefill.cancel)
            self._prefill.add_done_callback(lambda _: patience.cancel())
        elif self._prefill:
            self._prefill.cancel()
        if self._decode:
            self._decode.cancel()
        for leg in (self._prefill, self._decode):
            if leg and leg.done():
                _discard(leg)
            elif leg:
                leg.add_done_callback(_discard)
        self._end_prefill()
        super().close(client_left=False)


def _succeeded(leg: asyncio.Task[Any]) -> bool:
    return leg.done() and not leg.cancelled() and leg.exception() is None


def _discard(leg: asyncio.Task[Any]) -> None:
    if _succeeded(leg) and isinstance(leg.result(), Reply):
        leg.result().close()
