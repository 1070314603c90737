"""The handoffs of vLLM's own NIXL connectors, push and pull."""

import asyncio
import time

from kvpush_connector.contract import PushKind
from kvpush_router.request.handoff import Handoff
from kvpush_router.request.response import Response

LINGER_SECONDS = 2


class StockHandoff(Handoff):
    def time_transfer(self, response: Response) -> bool:
        """Times from prefill's answer to decode's first event, since these connectors give no figures by pair."""
        if response.events and self.legs.prefilled_at:
            tokens, seconds = self.request.facts.tokens, time.monotonic() - self.legs.prefilled_at
            self.context.metrics.time_transfer(
                self.pair, PushKind.of(tokens, self.pair.health.has_met), tokens, seconds
            )
        return response.events is not None


class NixlPullHandoff(StockHandoff):
    """The legs run in turn, because decode needs the block ids in prefill's answer to read the KV."""

    async def run_legs(self) -> Response:
        self.legs.start_prefill(self.is_movable)
        return await self.finish_legs()


class NixlPushHandoff(StockHandoff):
    """Both legs leave at once. The handoff cannot be called off, so it runs on after the client has left."""

    async def run_legs(self) -> Response:
        return await self.run_legs_together()

    def close(self, is_abandoned: bool = False) -> None:
        if is_abandoned and self.legs.decode and not self.legs.decode.done():
            self.context.supervisor.start("linger", self._close_after_the_write())
        else:
            super().close()

    async def _close_after_the_write(self) -> None:
        """Lets the write happen first, because decode frees its blocks only when the write lands."""
        assert self.legs.prefill and self.legs.decode
        try:
            await asyncio.wait(
                [self.legs.prefill], timeout=max(0, self.deadlines.prefill_due_at - self.context.clock.now())
            )
            await asyncio.wait([self.legs.decode], timeout=LINGER_SECONDS)
        finally:
            super().close()
