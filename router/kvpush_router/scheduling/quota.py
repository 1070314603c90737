"""Keeps one router's count of what each tenant with a quota has used, on all routers.

A request *claims* its tokens before it is admitted: its prompt's, and a guess at its answer's. They count for a minute,
and are corrected once it has ended. What a correction adds beyond the quota is a debt. It counts until there is room
for it, and then for its minute, so it is paid back once.

Routers tell each other their own use. Between two such exchanges, each may admit its even share of what was free. A
claim beyond that stays *unconfirmed* until the others have been told of it, and have answered with their own. So two
routers never both take the last room. They also pass on what a router had used when it fell silent, or its successor
would admit as much again.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvpush_common.router_contract import Count
from kvpush_router.errors import OverQuota
from kvpush_router.settings import Quota

WINDOW_SECONDS = 60
LONGEST_DEBT_SECONDS, DEBT_PARTS = 3600, 10  # a debt is booked in parts of the quota
SILENT_SECONDS = 1.5  # without a message, after which a router's use is passed on
OPEN_SECONDS = 5  # after which the open requests of a router that has fallen silent are taken to have ended


class Amount(NamedTuple):
    tokens: int = 0
    requests: int = 0  # that are open

    def plus(self, other: "Amount", times: int = 1) -> "Amount":
        return Amount(self.tokens + times * other.tokens, self.requests + times * other.requests)


class Usage(msgspec.Struct):
    """One tenant's, on one router, as it tells the others. Routers share no clock."""

    tokens: list[tuple[float, Count]]  # each with the seconds for which it still counts
    requests: Count
    unconfirmed: Amount  # which the others include


class Hearsay(msgspec.Struct):
    """One tenant's tokens on a router that has fallen silent, as of that router's last message."""

    router: str
    version: int
    tenant: str
    tokens: list[tuple[float, Count]]


@dataclass(eq=False)
class Claim:
    tenant: str
    amount: Amount
    ends_at: int = 0  # the second in which its tokens stop counting


@dataclass
class _Book:
    """One tenant's use on one router."""

    tokens: Counter[float] = field(default_factory=Counter)  # by when they stop counting
    requests: int = 0
    unconfirmed: Amount = field(default_factory=Amount)
    heard_at: float = math.inf
    version: int = 0

    def used(self, now: float) -> Amount:
        for end in [each for each in self.tokens if each <= now]:
            del self.tokens[end]
        if now - self.heard_at > OPEN_SECONDS:
            self.requests, self.unconfirmed = 0, Amount()
        return Amount(self.tokens.total(), self.requests)

    def tokens_left(self, now: float) -> list[tuple[float, int]]:
        return [(round(end - now, 2), tokens) for end, tokens in self.tokens.items() if tokens]


def _by_end(left: list[tuple[float, int]], now: float) -> Counter[float]:
    tokens = Counter[float]()
    for seconds, count in left:
        tokens[now + seconds] += count
    return tokens


class QuotaLedger:
    def __init__(self, quotas: Mapping[str, Quota]) -> None:
        self.quotas = quotas
        self.routers = 1  # this one, and those that answer it
        self.cut_off_routers = 0  # that serve but do not answer. Each is taken to use its even share
        self._own = {tenant: _Book() for tenant in quotas}
        self._others: dict[str, dict[str, _Book]] = {tenant: {} for tenant in quotas}  # and then by router
        self._untold = dict.fromkeys(quotas, Amount())  # claimed since the last exchange

    def try_claim(self, claim: Claim, now: float) -> bool:
        """Counts it as unconfirmed, if it fits. Confirm it or withdraw it."""
        if not self._fits(claim.tenant, self._used(claim.tenant, now).plus(claim.amount)):
            return False
        book, claim.ends_at = self._own[claim.tenant], round(now + WINDOW_SECONDS)
        book.tokens[claim.ends_at] += claim.amount.tokens
        book.requests, book.unconfirmed = book.requests + 1, book.unconfirmed.plus(claim.amount)
        self._untold[claim.tenant] = self._untold[claim.tenant].plus(claim.amount)
        return True

    def is_within_own_share(self, tenant: str, now: float) -> bool:
        """Whether the quota would hold if every router had claimed as much since the last exchange."""
        return self._fits(tenant, self._used(tenant, now).plus(self._untold[tenant], self.routers - 1))

    def holds(self, tenant: str, now: float) -> bool:
        return self._fits(tenant, self._used(tenant, now))

    def confirm(self, claim: Claim) -> None:
        book = self._own[claim.tenant]
        book.unconfirmed = book.unconfirmed.plus(claim.amount, -1)

    def withdraw(self, claim: Claim, now: float) -> None:
        self.confirm(claim)
        self.close(claim)
        self.settle(claim, 0, now)

    def close(self, claim: Claim) -> None:
        self._own[claim.tenant].requests -= 1

    def settle(self, claim: Claim, tokens: int, now: float) -> None:
        """Replaces the claim's guess with what was used. An engine's counts may come after `close`."""
        book, more = self._own[claim.tenant], tokens - claim.amount.tokens
        if more < 0 and claim.ends_at in book.tokens:
            book.tokens[claim.ends_at] += more
        limit, used = self.quotas[claim.tenant].tokens_per_minute, self._used(claim.tenant, now).tokens
        while limit and more > 0:
            part = min(more, max(limit - used, limit // DEBT_PARTS, 1))
            wait = self._seconds_to_free(claim.tenant, used + part - limit, now) if used + part > limit else 0
            part = more if wait >= LONGEST_DEBT_SECONDS else part
            book.tokens[round(now + min(wait, LONGEST_DEBT_SECONDS) + WINDOW_SECONDS)] += part
            used, more = used + part, more - part

    def refusal(self, claim: Claim, now: float, is_final: bool) -> OverQuota | None:
        """Unless it is final, there is none if only unconfirmed claims are in the way, since those may be withdrawn."""
        tenant, wanted = claim.tenant, self._used(claim.tenant, now).plus(claim.amount)
        for book in () if is_final else self._books(tenant):
            wanted = wanted.plus(book.unconfirmed, -1)
        quota, limit = self.quotas[tenant], self._limit(tenant)
        if wanted.tokens > limit.tokens:
            seconds = self._seconds_to_free(tenant, wanted.tokens - limit.tokens, now)
            message = f"The quota of {quota.tokens_per_minute:,} tokens a minute is used up. Try again in {seconds} s."
            message += " A router cannot be reached, and is taken to use its share." * bool(self.cut_off_routers)
        elif wanted.requests > limit.requests or is_final:
            most = quota.max_concurrent_requests
            seconds, message = (
                1,
                f"The quota{f' of {most:,} requests at once' if most else ''} is used up. Try again shortly.",
            )
        else:
            return None
        return OverQuota(message, {"Retry-After": str(seconds), **self.headers(tenant, now)})

    def headers(self, tenant: str, now: float) -> dict[str, str]:
        """They are OpenAI's. Here those about requests count the open ones."""
        quota, used, headers = self.quotas[tenant], self._used(tenant, now), dict[str, str]()
        left = self._limit(tenant).plus(used, -1)
        for name, limit, count, seconds in (
            ("tokens", quota.tokens_per_minute, left.tokens, self._seconds_to_free(tenant, used.tokens, now)),
            ("requests", quota.max_concurrent_requests, left.requests, 1),
        ):
            if limit:
                values = {"limit": limit, "remaining": max(0, count), "reset": f"{seconds}s"}
                headers |= {f"x-ratelimit-{what}-{name}": str(value) for what, value in values.items()}
        return headers

    def tell(self, tenants: Collection[str], now: float) -> dict[str, Usage]:
        usages = {}
        for tenant in filter(self._own.__contains__, tenants):  # during a rollout, routers may know of other quotas
            (book := self._own[tenant]).used(now)
            usages[tenant] = Usage(book.tokens_left(now), book.requests, book.unconfirmed)
        return usages

    def tell_of_silent(self, tenants: Collection[str], now: float) -> list[Hearsay]:
        return [
            Hearsay(router, book.version, tenant, book.tokens_left(now))
            for tenant in filter(self._others.__contains__, tenants)
            for router, book in self._others[tenant].items()
            if now - book.heard_at > SILENT_SECONDS and book.used(now).tokens
        ]

    def hear_of_silent(self, it: Hearsay, now: float) -> None:
        known = self._others.get(it.tenant, {}).get(it.router)
        if it.tenant in self._others and not (known and known.version >= it.version):
            self._others[it.tenant][it.router] = _Book(_by_end(it.tokens, now), heard_at=-math.inf, version=it.version)

    def untold(self, tenants: Collection[str]) -> dict[str, Amount]:
        return {tenant: self._untold[tenant] for tenant in tenants}

    def note_told(self, told: Mapping[str, Amount]) -> None:
        """Call it once the others have answered. Until then, this router does not know what they have taken."""
        for tenant, amount in told.items():
            self._untold[tenant] = self._untold[tenant].plus(amount, -1)

    def hear(self, router: str, version: int, usages: Mapping[str, Usage], now: float) -> None:
        """What a router has used goes on counting after it has gone. Its messages may overtake each other."""
        for tenant in usages.keys() & self._others.keys():
            if (known := self._others[tenant].get(router)) and known.version > version:
                continue
            usage, tokens = usages[tenant], _by_end(usages[tenant].tokens, now)
            live = {
                name: book
                for name, book in self._others[tenant].items()
                if any(book.used(now)) or now - book.heard_at < OPEN_SECONDS
            }
            self._others[tenant] = live | {router: _Book(tokens, usage.requests, usage.unconfirmed, now, version)}

    def _books(self, tenant: str) -> Iterator[_Book]:
        yield self._own[tenant]
        yield from self._others[tenant].values()

    def _used(self, tenant: str, now: float) -> Amount:
        return Amount(*map(sum, zip(*(book.used(now) for book in self._books(tenant)), strict=True)))

    def _limit(self, tenant: str) -> Amount:
        quota, share = self.quotas[tenant], self.routers / (self.routers + self.cut_off_routers)
        return Amount(*(math.ceil(share * (each or 2**62)) for each in quota))

    def _fits(self, tenant: str, amount: Amount) -> bool:
        limit = self._limit(tenant)
        return amount.tokens <= limit.tokens and amount.requests <= limit.requests

    def _seconds_to_free(self, tenant: str, tokens: int, now: float) -> int:
        for end, count in sorted(each for book in self._books(tenant) for each in book.tokens.items()):
            if (tokens := tokens - count) <= 0:
                return max(1, math.ceil(end - now))
        return WINDOW_SECONDS if tokens else 0
