"""Describes a prompt by hashes of its first bytes, so that it can be found in the engines' caches with no tokenizer.

The hashes depend on the content alone, so every router computes the same ones.
"""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvpush_connector.handoff.messages import Anchors

CHUNK_BYTES = 512
LAST_CHUNKS = 2
HEAD_BYTES = 1024
KEY_BITS = 2**52 - 1  # so that an anchor is exact in any JSON parser
# The numbers of chunks after which every prompt has an anchor: 1, 2, 4, 8, 12, and from 16 four for each doubling.
GRID = sorted({1, 2, 4, 8, 12, *(steps << power for power in range(2, 18) for steps in (4, 5, 6, 7))})


@dataclass(frozen=True)
class Turn:
    """Where one message starts in a prompt. An answer is whatever the model made: text, reasoning, or a tool call."""

    offset: int
    is_answer: bool


@dataclass(frozen=True)
class Prefix:
    size: int  # the prompt's, in bytes
    chain: Sequence[int]  # for each chunk, a hash of the prompt up to that chunk's end
    head: int | None  # a hash that all prompts with the same first kilobyte share; none for a shorter prompt
    conversation: int | None  # a hash that all requests of one conversation share
    history: int  # the bytes before the newest question, which the endpoint that last answered has cached
    session: int | None = None  # a hash of the client's own name for its session, which may hold several conversations
    # A strong hash of its salt, and of a secret. A tenant that could work out another's scope could make a CRC collide,
    # and so learn from its placements which prompts that one has sent.
    scope: int = 0
    opening: int = 0  # the bytes that `conversation` covers

    @property
    def own_anchor(self) -> int | None:
        """Tells its conversation from all others. A plain prompt with no session has none."""
        is_plain = self.conversation == self.head and self.session is None
        return None if is_plain else hash((self.scope, self.conversation or 0, self.session or 0)) & KEY_BITS

    def all_anchors(self) -> list[int]:
        """Returns the anchor of each chunk. Each has its place in it, so only CRCs of one length can collide."""
        scope = self.scope
        return [(place << 32 | crc) ^ scope for place, crc in enumerate(self.chain)]

    def anchors(self) -> Anchors | None:
        """Returns the few that an endpoint keeps.

        The last ones match a prompt that continues this one. Those on the grid match one that shares only its start,
        and show how much is left once the endpoint has evicted its end.
        """
        chunks, own = len(self.chain), self.own_anchor
        counts = {each for each in GRID if each <= chunks} | set(range(max(1, chunks - LAST_CHUNKS + 1), chunks + 1))
        ends = {(each - 1 << 32 | self.chain[each - 1]) ^ self.scope: each * CHUNK_BYTES for each in counts}
        if own is not None and self.size:
            ends[own] = self.opening or self.size
        hashes = tuple(sorted(ends, key=ends.__getitem__))
        return Anchors(hashes, tuple(map(ends.__getitem__, hashes)), self.size, own, self.history > 0) if ends else None


NO_PREFIX = Prefix(0, (), None, None, 0)


def hash_prefix(
    prompt: bytes, turns: Sequence[Turn] = (), salt: bytes = b"", size: int | None = None, session: bytes = b""
) -> Prefix:
    """Hashes a prompt. Prompts with different salts, such as those for two LoRA adapters, share no hash.

    If `prompt` is only the start of a very long one, `size` is that of the whole.
    """
    size = len(prompt) if size is None else size
    view, running, starts = memoryview(prompt), zlib.crc32(salt), range(0, len(prompt) - CHUNK_BYTES, CHUNK_BYTES)
    chain = [running := zlib.crc32(prompt[start : start + CHUNK_BYTES], running) for start in starts]
    head = chain[HEAD_BYTES // CHUNK_BYTES - 1] if len(prompt) > HEAD_BYTES else None
    scope = int.from_bytes(hashlib.sha256(salt).digest()[:8]) & KEY_BITS
    session_hash = zlib.crc32(session, zlib.crc32(salt)) if session else None
    if not turns:
        return Prefix(size, chain, head, head, 0, session_hash, scope)
    answers = [number for number, turn in enumerate(turns) if turn.is_answer]
    # Every request of a conversation repeats its opening: all that comes before the first answer to a question.
    first_answer = next((number for number in answers if number and not turns[number - 1].is_answer), None)
    opening = view if first_answer is None else view[: turns[first_answer].offset]
    history = turns[min(answers[-1] + 1, len(turns) - 1)].offset if answers else 0
    return Prefix(size, chain, head, zlib.crc32(opening, zlib.crc32(salt)), history, session_hash, scope, len(opening))
