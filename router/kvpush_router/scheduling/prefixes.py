"""Recognises prompts that an endpoint has probably cached, in bounded memory and with no tokenizer.

A prompt's hashes depend on its bytes alone, so every router computes the same ones and sends it the same way. Each
router's own memory only adds to that: it knows how much of a prompt it has seen before, and where it sent that prompt
when load ruled out the usual endpoint.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

CHUNK_BYTES = 512
LAST_CHUNKS = 4
HEAD_BYTES = 1024
MOST_REMEMBERED = 100_000


@dataclass(frozen=True)
class Turn:
    """Where one message of the user or the assistant starts in a prompt."""

    offset: int
    is_answer: bool


@dataclass(frozen=True)
class Prefix:
    size: int  # the prompt's, in bytes
    chain: Sequence[int]  # for each chunk, a hash of the prompt up to that chunk's end
    head: int | None  # a hash that all prompts with the same first kilobyte share; none for a shorter prompt
    conversation: int | None  # a hash that all requests of one conversation share
    history: int  # the bytes before the newest question, which the endpoint that last answered has cached


NO_PREFIX = Prefix(0, (), None, None, 0)


def hash_prefix(prompt: bytes, turns: Sequence[Turn] = (), salt: bytes = b"", size: int | None = None) -> Prefix:
    """Hashes a prompt. Prompts with different salts, such as those for two LoRA adapters, share no hash.

    If `prompt` is only the start of a very long one, `size` is that of the whole.
    """
    size = len(prompt) if size is None else size
    view, chain, running = memoryview(prompt), [], zlib.crc32(salt)
    for end in range(CHUNK_BYTES, len(prompt), CHUNK_BYTES):
        chain.append(running := zlib.crc32(view[end - CHUNK_BYTES : end], running))
    head = chain[HEAD_BYTES // CHUNK_BYTES - 1] if len(prompt) > HEAD_BYTES else None
    if not turns:
        return Prefix(size, chain, head, head, 0)
    # Every request of a conversation repeats its opening: all that comes before the second turn.
    opening = view[: turns[1].offset] if len(turns) > 1 else view
    last_answer = max((number for number, turn in enumerate(turns) if turn.is_answer), default=None)
    history = 0 if last_answer is None else turns[min(last_answer + 1, len(turns) - 1)].offset
    return Prefix(size, chain, head, zlib.crc32(opening, zlib.crc32(salt)), history)


class PrefixMemory:
    """Remembers which decode endpoint recent prompts went to. When it is full, it drops the older half."""

    def __init__(self) -> None:
        self._newer: dict[int, str] = {}
        self._older: dict[int, str] = {}

    def remember(self, prefix: Prefix, decode: str) -> None:
        """Stores a few of the prompt's hashes.

        The last ones match a prompt that continues this one. Those at each power of two match a prompt that shares only
        its start.
        """
        chain = prefix.chain
        for running in (*(chain[2**power - 1] for power in range(len(chain).bit_length())), *chain[-LAST_CHUNKS:]):
            self._newer[running] = decode
        if len(self._newer) >= MOST_REMEMBERED // 2:
            self._older, self._newer = self._newer, {}

    def recall(self, prefix: Prefix) -> tuple[int, str | None]:
        """Returns how many of the prompt's first bytes were seen before, and the decode endpoint that they went to."""
        for place in reversed(range(len(prefix.chain))):
            if decode := self._newer.get(prefix.chain[place]) or self._older.get(prefix.chain[place]):
                return (place + 1) * CHUNK_BYTES, decode
        return 0, None
