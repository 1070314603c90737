"""How long one engine step takes on a GPU. The simulator asks this, and so does the lab's paced model.

The scheduler never sees it, and learns step times with a model of its own. The environment of the lab's engines has no
kvpush, so their plugin has a link to this file, which must import nothing of ours.
"""

import math
import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class StepCost:
    """Each cost is in seconds."""

    fixed: float
    per_token: float  # that the step computes
    per_context_token: float = 0.0  # whose KV the step reads
    per_attention_pair: float = 0.0  # of a computed token and one before it, so a prompt's later chunks cost more
    all_experts: float = 0.0  # to read the weights of every expert. A small batch uses only some
    routed_share: float = 1.0  # of the experts, that one token uses
    noise: float = 0.0  # the standard deviation of the logarithm of a step's time

    def mean_seconds(self, tokens: float, context_tokens: float, attention_pairs: float) -> float:
        return (
            self.fixed
            + self.per_token * tokens
            + self.per_context_token * context_tokens
            + self.per_attention_pair * attention_pairs
            + self.all_experts * (1 - math.pow(1 - self.routed_share, tokens))
        )

    def seconds(self, tokens: float, context_tokens: float, attention_pairs: float, chance: random.Random) -> float:
        jitter = math.exp(chance.gauss(-(self.noise**2) / 2, self.noise)) if self.noise else 1
        return jitter * self.mean_seconds(tokens, context_tokens, attention_pairs)

    def slowed(self, times: float) -> "StepCost":
        costs = "fixed", "per_token", "per_context_token", "per_attention_pair", "all_experts"
        return replace(self, **{name: times * getattr(self, name) for name in costs})


def attention_pairs(position: float, tokens: float) -> float:
    """Counts the pairs in a chunk of that many tokens, which starts at that position of its sequence."""
    return tokens * (position + (tokens + 1) / 2)
