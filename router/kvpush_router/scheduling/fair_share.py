"""Keeps each tenant's account in tokens, by start-time fair queueing.

A tenant's *standing* is the tokens that it has been served, divided by its weight. The tenant with the lowest standing
goes next, so those that all want more are served in the ratio of their weights, and one that is alone gets everything.

The *level* is the standing of the tenants that are being served now. One that asks for less than its share falls below
the level, and is *owed* service. It can fall only so far, so idleness buys a short burst and no more.

A request is charged when it is placed, with a guess at its answer's length, and corrected when it has ended. A
correction leaves a tenant little above the level, since the capacity that its long answers took may have been idle.
"""

from collections.abc import Mapping
from dataclasses import dataclass

BURST_TOKENS = 8192  # the most that a tenant can be owed
DEBT_TOKENS = 32_768  # about the most that it can owe
FIRST_GUESS_TOKENS = 128  # of a new tenant's answers
GUESS_STEP = 0.1  # how far each answer moves that guess, once there have been a few


@dataclass(slots=True)
class Account:
    weight: float
    standing: float
    answer_tokens: float = FIRST_GUESS_TOKENS  # of each sequence
    answers: int = 0


class FairShare:
    def __init__(self, weights: Mapping[str, float]) -> None:
        """A tenant that is not listed has the weight 1."""
        self._weights, self._level = weights, 0.0
        self._accounts: dict[str, Account] = {}

    def weight(self, tenant: str) -> float:
        return self._weights.get(tenant, 1)

    def standing(self, tenant: str) -> float:
        return self._account(tenant).standing

    def usual_answer_tokens(self, tenant: str) -> float | None:
        """Is None until an answer of its has ended."""
        return account.answer_tokens if (account := self._account(tenant)).answers else None

    def is_owed(self, tenant: str) -> bool:
        return self.standing(tenant) < self._level

    def charge(self, tenant: str, prompt_tokens: int, sequences: int = 1) -> float:
        """Charges a request that has been placed, and returns the amount."""
        account = self._account(tenant)
        self._level = max(self._level, account.standing)
        account.standing += (tokens := prompt_tokens + sequences * account.answer_tokens) / account.weight
        return tokens

    def correct(self, tenant: str, charged: float, prompt_tokens: int, answer_tokens: int, sequences: int = 1) -> None:
        account = self._account(tenant)
        tokens, standing = prompt_tokens + answer_tokens, account.standing
        highest = max(standing, self._level + (DEBT_TOKENS + tokens) / account.weight)
        account.standing = min(standing + (tokens - charged) / account.weight, highest)
        if answer_tokens:
            account.answers += 1
            step = max(GUESS_STEP, 1 / account.answers)
            account.answer_tokens += step * (answer_tokens / max(1, sequences) - account.answer_tokens)

    def _account(self, tenant: str) -> Account:
        if (account := self._accounts.get(tenant)) is None:
            account = self._accounts[tenant] = Account(self.weight(tenant), standing=-float("inf"))
        account.standing = max(account.standing, self._level - BURST_TOKENS / account.weight)
        return account
