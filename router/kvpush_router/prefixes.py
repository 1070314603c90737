"""Recognises prompts that engines have probably cached, in bounded memory and with no tokenizer.

A prompt's keys are functions of its bytes alone, so every router sends it the same way. What one router remembers only
adds to that: where it sent a prompt when load ruled out the usual engine, and how much of a prompt it has seen before.
"""

import re
import zlib
from dataclasses import dataclass

CHUNK_BYTES = 512
LAST_CHUNKS = 4
HEAD_BYTES = 1024
MOST_REMEMBERED = 100_000

_TURN = re.compile(rb'"role"\s*:\s*"(user|assistant)"')  # text cannot match, since its quotation marks are escaped


@dataclass(frozen=True)
class Prefix:
    size: int
    chain: list[int]  # a hash of the prompt up to the end of each chunk
    head: int | None  # the same for all prompts that start alike; none for one too short to matter
    conversation: int | None  # the same for every turn of one
    history: int  # bytes up to the end of the last answer, which the engine that gave it has cached


def read_prefix(prompt: bytes, salt: bytes) -> Prefix:
    view, chain, running = memoryview(prompt), [], zlib.crc32(salt)
    for end in range(CHUNK_BYTES, len(prompt), CHUNK_BYTES):
        chain.append(running := zlib.crc32(view[end - CHUNK_BYTES : end], running))
    head = chain[HEAD_BYTES // CHUNK_BYTES - 1] if len(prompt) > HEAD_BYTES else None
    turns = [(found.start(), found[1] == b"user") for found in _TURN.finditer(prompt)] if prompt[:1] != b'"' else []
    if not turns:
        return Prefix(len(prompt), chain, head, head, 0)
    # Whichever key comes first, a message's end is the last "}" before the next message's role.
    opening = prompt.rfind(b"}", 0, turns[1][0] if len(turns) > 1 else len(prompt))
    answers = [number for number, (_, is_user) in enumerate(turns) if not is_user]
    history = 0
    if answers:
        history = prompt.rfind(b"}", 0, turns[answers[-1] + 1][0]) if answers[-1] + 1 < len(turns) else turns[-1][0]
    return Prefix(len(prompt), chain, head, zlib.crc32(view[: max(opening, 0)], zlib.crc32(salt)), max(history, 0))


class PrefixMemory:
    def __init__(self) -> None:
        self._young: dict[int, str] = {}
        self._old: dict[int, str] = {}

    def remember(self, prefix: Prefix, decode: str) -> None:
        """Its end, for a prompt that goes on from it, and each power of two, for one that shares only its start."""
        chain = prefix.chain
        for running in (*(chain[2**power - 1] for power in range(len(chain).bit_length())), *chain[-LAST_CHUNKS:]):
            self._young[running] = decode
        if len(self._young) >= MOST_REMEMBERED // 2:
            self._old, self._young = self._young, {}

    def recall(self, prefix: Prefix) -> tuple[int, str | None]:
        """The length in bytes of the longest start that has been seen, and the decode engine that it last went to."""
        for place in reversed(range(len(prefix.chain))):
            if decode := self._young.get(prefix.chain[place]) or self._old.get(prefix.chain[place]):
                return (place + 1) * CHUNK_BYTES, decode
        return 0, None
