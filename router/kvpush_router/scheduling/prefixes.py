"""Recognises prompts that an endpoint has probably cached, in bounded memory and with no tokenizer.

A prompt's hashes depend on its content alone, so every router computes the same ones and sends it the same way. Each
router's own memory only adds to that: it knows how much of a prompt it has seen before, and where it sent that prompt
when load ruled out the usual endpoint.
"""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

CHUNK_BYTES = 512
LAST_CHUNKS = 4
HEAD_BYTES = 1024
MOST_REMEMBERED = 100_000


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
    scope: int = 0  # a strong hash of its salt. A CRC can be made to collide, which would show another tenant's prompts

    @property
    def own_key(self) -> int | None:
        """Tells its conversation from all others. A plain prompt with no session has none."""
        is_plain = self.conversation == self.head and self.session is None
        return None if is_plain else hash((self.scope, self.conversation or 0, self.session or 0))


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
    scope = int.from_bytes(hashlib.sha256(salt).digest()[:8])
    session_hash = zlib.crc32(session, zlib.crc32(salt)) if session else None
    if not turns:
        return Prefix(size, chain, head, head, 0, session_hash, scope)
    answers = [number for number, turn in enumerate(turns) if turn.is_answer]
    # Every request of a conversation repeats its opening: all that comes before the first answer to a question.
    first_answer = next((number for number in answers if number and not turns[number - 1].is_answer), None)
    opening = view if first_answer is None else view[: turns[first_answer].offset]
    history = turns[min(answers[-1] + 1, len(turns) - 1)].offset if answers else 0
    return Prefix(size, chain, head, zlib.crc32(opening, zlib.crc32(salt)), history, session_hash, scope)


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
            self._newer[running ^ prefix.scope] = decode
        if prefix.own_key is not None:
            self._newer[prefix.own_key] = decode
        if len(self._newer) >= MOST_REMEMBERED // 2:
            self._older, self._newer = self._newer, {}

    def recall(self, prefix: Prefix) -> tuple[int, str | None]:
        """Returns how many of the prompt's first bytes were seen before, and the decode endpoint that they went to."""
        for place in reversed(range(len(prefix.chain))):
            if decode := self.decode_of(prefix.chain[place] ^ prefix.scope):
                return (place + 1) * CHUNK_BYTES, decode
        return 0, None

    def decode_of(self, key: int) -> str | None:
        return self._newer.get(key) or self._older.get(key)
