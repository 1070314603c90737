"""What the state machines ask for. The `engine` package carries each effect out."""

from dataclasses import dataclass

from kvpush_connector.handoff.messages import Blocks, CacheCounts, Message, Outcome, Peer, SampledToken


@dataclass(frozen=True)
class Send:
    to: Peer
    message: Message


@dataclass(frozen=True)
class Unpin:
    """Give these blocks back to vLLM, because no write can touch them any more."""

    blocks: Blocks


@dataclass(frozen=True)
class Write:
    """Write the source blocks into the peer's target blocks."""

    handoff: str
    number: int
    to: Peer
    source: Blocks
    target: Blocks
    notify: str


@dataclass(frozen=True)
class StopWriting:
    """Drop the parts of this handoff's writes that have not been posted. Each write is still reported when it ends."""

    handoff: str


@dataclass(frozen=True)
class Reconnect:
    """Shake hands with this prefill engine anew, because it never got our handshake."""

    peer: Peer


@dataclass(frozen=True)
class CountCached:
    """Have the usage of decode's request show these counts."""

    handoff: str
    counts: CacheCounts


@dataclass(frozen=True)
class StartAnswer:
    """Give decode's request this token as its first, while its KV is still on the way."""

    handoff: str
    token: SampledToken


@dataclass(frozen=True)
class Fail:
    """End decode's request with an error."""

    handoff: str


@dataclass(frozen=True)
class Ended:
    """Count and log the end of a handoff."""

    handoff: str
    outcome: Outcome


Effect = Send | Unpin | Write | StopWriting | Reconnect | CountCached | StartAnswer | Fail | Ended


def count_blocks(blocks: Blocks | None) -> int:
    return sum(map(len, blocks or ()))
