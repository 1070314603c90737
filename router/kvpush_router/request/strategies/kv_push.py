"""The handoff of kvpush's own connector. Both legs leave at once, and either engine can call the handoff off."""

from kvpush_connector.journal import Watch
from kvpush_router.request.handoff import Handoff
from kvpush_router.request.response import Response
from kvpush_router.scheduling.placement import Reason
from kvpush_router.settings import FallbackPolicy


class KVPushHandoff(Handoff):
    async def run_legs(self) -> Response:
        self.may_start_early = self.placement.may_start_early and self._can_recover_after_a_token()
        if self.placement.local_below:
            return await self._ask_decode_first()
        return await self.run_legs_together()

    def _can_recover_after_a_token(self) -> bool:
        """Whether the request would still be served if its handoff failed after decode had sent prefill's token.

        A whole answer is held back, so it can start again. A stream needs a journal, and an endpoint to fall back to.
        A probe has no journal, which is as well: it has to wait for the KV.
        """
        journal = self._journal
        if journal is None or journal.is_resuming or not self.endpoint.runs_kvpush:
            return False
        may_fall_back = self.context.settings.fallback_policy is FallbackPolicy.LOCAL
        return not self.request.is_streamed or (may_fall_back and journal.watch(self.endpoint) is Watch.JOURNAL)

    async def _ask_decode_first(self) -> Response:
        """Serves a prompt that seems cached. The prefill leg leaves only if decode finds that it needs the KV.

        Only decode knows its cache. Asking it means that a wrong guess costs a short delay, not a long prefill there.
        """
        assert self.pair.prefill.push_address
        params = self.pair.prefill.push_address.for_decode(self.id)
        params.local_below = self.placement.local_below
        decode = self.start_decode(params)
        if await self.deadlines.wait_for_cache_check(decode):
            self.unsplit_reason = Reason.CACHED_PREFIX
            return await decode
        self.reservation.start_handoff(self.pair.prefill)
        self.legs.start_prefill(self.is_movable)
        return await self.finish_legs()

    def time_transfer(self, response: Response) -> bool:
        return True  # prefill times each push itself

    def close(self, is_abandoned: bool = False) -> None:
        if self.legs.prefill and not self.is_delivered:
            # Decode releases prefill's blocks too, but only if it saw the request. If both fail, a lease runs out.
            self.context.supervisor.start("release", self.context.client.release(self.pair.prefill, self.id))
        super().close()
