"""A model of vLLM's KV cache. Running requests share the spans that they have in common, and pin them.

A span that nobody pins stays cached until its room is needed. The one that was released longest ago goes first, from
its end, and a request releases its last span first. So a cached prefix shrinks, and never has a hole.
"""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import overload

from kvpush_capacity.hardware import BLOCK_TOKENS
from kvpush_capacity.traces.requests import Span

Block = tuple[int, int]  # a span's id, and how many of its tokens reach the block's end


class Blocks(Sequence[Block]):
    """Stands for the hashes of a prompt's blocks. Each is made only when it is asked for."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans, self._starts = spans, list(itertools.accumulate((span.tokens for span in spans), initial=0))

    def __len__(self) -> int:
        return self._starts[-1] // BLOCK_TOKENS

    @overload
    def __getitem__(self, place: int) -> Block: ...
    @overload
    def __getitem__(self, place: slice) -> list[Block]: ...
    def __getitem__(self, place: int | slice) -> Block | list[Block]:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        span = bisect.bisect_left(self._starts, end := (place + 1) * BLOCK_TOKENS) - 1
        return self._spans[span].id, end - self._starts[span]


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
        self.evict()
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

    def has(self, block: Block) -> bool:
        return self._filled.get(block[0], 0) >= block[1]

    def insert(self, spans: Sequence[Span], tokens: int) -> None:
        """Caches a prompt's first tokens with no request, as the most recently used."""
        starts = itertools.accumulate((span.tokens for span in spans), initial=0)
        for span, start in reversed(list(zip(spans, starts, strict=False))):
            if start < tokens and span.id not in self._pins:
                before = self._filled.get(span.id, 0)
                self._filled[span.id] = max(before, min(span.tokens, tokens - start))
                self._evictable_tokens += self._filled[span.id] - before
                self._evictable[span.id] = None
                self._evictable.move_to_end(span.id)

    def evict_first(self, blocks: Iterable[Block]) -> None:
        for span_id in dict.fromkeys(span_id for span_id, _ in blocks):
            if span_id in self._evictable:
                self._evictable.move_to_end(span_id, last=False)

    def grow(self, tokens: int) -> None:
        """Takes room for answers' tokens, which each request gives back with `release`."""
        self.used += tokens

    def release(self, spans: Sequence[Span], grown: int = 0) -> None:
        """The spans must have been filled. The last is the request's own, and keeps what it has grown by."""
        self.evict()
        self.used -= grown
        self._filled[spans[-1].id] += grown
        for span in reversed(spans):
            self._pins[span.id] -= 1
            if not self._pins[span.id]:
                del self._pins[span.id]
                self.used -= span.tokens
                self._evictable[span.id] = None
                self._evictable_tokens += self._filled[span.id]

    def evict(self) -> None:
        while self._evictable and (excess := self.used + self._evictable_tokens - self.capacity) > 0:
            oldest = next(iter(self._evictable))
            taken = min(excess, self._filled[oldest])
            self._filled[oldest] -= taken
            self._evictable_tokens -= taken
            if not self._filled[oldest]:
                del self._filled[oldest], self._evictable[oldest]
