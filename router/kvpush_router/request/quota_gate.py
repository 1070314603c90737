"""Admits a request within its tenant's quota. One that is refused never reaches the scheduler, or the autoscaler."""

import asyncio
import random
import time

from kvpush_router.errors import BadRequest, OverQuota
from kvpush_router.request.peer_routers import PeerRouters
from kvpush_router.scheduling.fair_share import FIRST_GUESS_TOKENS
from kvpush_router.scheduling.quota import Amount, Claim, QuotaLedger
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.scheduler import Scheduler

# Two routers may both withdraw their claims to the last room. Each then tries again after a random pause.
TRIES, LONGEST_PAUSE_SECONDS = 5, 0.06
CLEARLY_MORE = 1.25  # than the quota, by an estimate
FIRST_SHARE = 0.05  # of the quota, which an answer may claim until a tenant's usual one is known


class QuotaGate:
    def __init__(self, ledger: QuotaLedger, peers: PeerRouters, scheduler: Scheduler) -> None:
        self.ledger, self._peers, self._scheduler = ledger, peers, scheduler

    async def admit(self, facts: RequestFacts) -> Claim | None:
        """Raises OverQuota. Close and settle the claim, if there is one."""
        if not (facts.generates and facts.tenant in self.ledger.quotas):
            return None
        if facts.is_background:
            raise BadRequest("A tenant with a quota cannot have background responses, since they cannot be counted.")
        await self._peers.wait_until_listed()
        claim, tries = self._claim_for(facts), 0
        while not await self._try(claim):
            tries += 1
            if refusal := self.ledger.refusal(claim, time.monotonic(), is_final=tries == TRIES):
                raise refusal
            await asyncio.sleep(random.uniform(0, LONGEST_PAUSE_SECONDS))
        return claim

    async def _try(self, claim: Claim) -> bool:
        ledger, tenant = self.ledger, claim.tenant
        if not ledger.try_claim(claim, time.monotonic()):
            await self._peers.exchange(tenant)  # another router's request may just have ended
            if not ledger.try_claim(claim, time.monotonic()):
                return False
        is_held = False
        try:
            if self._peers.are_new or not ledger.is_within_own_share(tenant, time.monotonic()):
                await self._peers.exchange(tenant)
            is_held = ledger.holds(tenant, time.monotonic())
        finally:
            if is_held:
                ledger.confirm(claim)
            else:
                ledger.withdraw(claim, time.monotonic())
        return is_held

    def _claim_for(self, facts: RequestFacts) -> Claim:
        """Clients ask for far longer answers than they get, so an answer counts as its tenant's usual one."""
        if not (limit := self.ledger.quotas[facts.tenant].tokens_per_minute):
            return Claim(facts.tenant, Amount(0, 1))
        prompt = round(self._scheduler.placer.estimates.tokens_of(facts))
        if min(prompt, facts.tokens) > CLEARLY_MORE * limit:  # the first is learned from other tenants' text too
            message = f"The prompt has about {prompt:,} tokens, which is more than the quota of {limit:,} a minute."
            raise OverQuota(message, {"X-Should-Retry": "false", **self.ledger.headers(facts.tenant, time.monotonic())})
        usual = self._scheduler.fair_share.usual_answer_tokens(facts.tenant)
        if usual is None:
            usual = min(facts.most_answer_tokens or FIRST_GUESS_TOKENS, max(FIRST_GUESS_TOKENS, FIRST_SHARE * limit))
        answer = facts.sequences * min(usual, facts.most_answer_tokens or usual)
        return Claim(facts.tenant, Amount(min(limit, round(prompt + answer)), 1))
