"""A model of vLLM's KV cache. Running requests share the spans that they have in common, and pin them.

A span that nobody pins stays cached until its room is needed. The one that was released longest ago goes first, from
its end, and a request releases its last span first. So a cached prefix shrinks, and never has a hole.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from kvpush_lab.hardware.profiles import BLOCK_TOKENS
from kvpush_lab.traces.requests import Span


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = BLOCK_TOKENS  # by running requests. vLLM keeps one block empty
        self._pins = Counter[int]()  # by span id, like the next two
        self._filled: dict[int, int] = {}  # the tokens that have their KV
        self._evictable = OrderedDict[int, None]()
        self._evictable_tokens = 0

    def hit(self, spans: Sequence[Span]) -> int:
        """Returns how many of a prompt's first tokens are cached, in whole blocks."""
        self._evict()
        tokens = 0
        for span in spans:
            tokens += (filled := self._filled.get(span.id, 0))
            if filled < span.tokens:
                break
        return tokens - tokens % BLOCK_TOKENS

    def has_room(self, spans: Sequence[Span]) -> bool:
        return self.used + sum(span.tokens for span in spans if span.id not in self._pins) <= self.capacity

    def pin(self, spans: Sequence[Span]) -> None:
        for span in spans:
            if span.id not in self._pins:
                self.used += span.tokens
            if span.id in self._evictable:
                del self._evictable[span.id]
                self._evictable_tokens -= self._filled[span.id]
            self._pins[span.id] += 1

    def fill(self, spans: Sequence[Span]) -> None:
        self._filled.update((span.id, span.tokens) for span in spans)

    def grow(self, tokens: int) -> None:
        """Takes room for answers' tokens, which each request gives back with `release`."""
        self.used += tokens

    def release(self, spans: Sequence[Span], grown: int = 0) -> None:
        """The spans must have been filled. The last is the request's own, and keeps what it has grown by."""
        self._evict()
        self.used -= grown
        self._filled[spans[-1].id] += grown
        for span in reversed(spans):
            self._pins[span.id] -= 1
            if not self._pins[span.id]:
                del self._pins[span.id]
                self.used -= span.tokens
                self._evictable[span.id] = None
                self._evictable_tokens += self._filled[span.id]

    def _evict(self) -> None:
        while self._evictable and (excess := self.used + self._evictable_tokens - self.capacity) > 0:
            oldest = next(iter(self._evictable))
            taken = min(excess, self._filled[oldest])
            self._filled[oldest] -= taken
            self._evictable_tokens -= taken
            if not self._filled[oldest]:
                del self._filled[oldest], self._evictable[oldest]
