"""What engines say to each other on the side channel. Decoding checks every field.

Engines outlive upgrades, so each envelope gives its sender's protocol version. A later version may add kinds of message
and optional fields, and changes nothing else. An engine sends a peer only the kinds that the peer's version has, and
ignores fields that it does not know.
"""

from enum import StrEnum
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

PROTOCOL_VERSION = 5
OLDEST_VERSION = 4  # that a peer may have. It is the last release's
CACHED_VERSION = 5  # the first in which decode's own usage has prefill's counts of cached tokens

Name = Annotated[str, Meta(min_length=1, max_length=512)]
Host = Annotated[str, Meta(max_length=253, pattern=r"\A[A-Za-z0-9:][-A-Za-z0-9.:]*\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Blocks = tuple[tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...], ...]  # for each cache group
Place = Annotated[int, Meta(ge=0, lt=2**31)]
Ranges = tuple[tuple[Place, Place], ...]  # for each cache group, the start and the stop of some of a prompt's blocks
Hashes = Annotated[tuple[bytes, ...], Meta(min_length=1)]  # vLLM's, of each of a prompt's whole blocks


class Peer(msgspec.Struct, frozen=True):
    """The other endpoint of a handoff: one process, and the address of its side channel."""

    engine_id: Name
    host: Host
    port: Port
    ranks: Ranks  # in each stage
    stages: Ranks = 1  # of its pipeline, each of which holds some of the layers


class Prompt(msgspec.Struct, frozen=True):
    tokens: int
    digest: bytes


class SampledToken(msgspec.Struct, frozen=True):
    """The token that prefill sampled after the prompt."""

    id: Annotated[int, Meta(ge=0)]
    sampling: bytes  # a digest of the settings that it was sampled with
    is_stop: bool = False
    stop_reason: int | None = None  # as vLLM gives it: the token, unless that is the model's own end of text


class CacheCounts(msgspec.Struct, frozen=True):
    """How many of a prompt's tokens prefill found in its cache, and how many it added."""

    read: Annotated[int, Meta(ge=0)] = 0
    created: Annotated[int, Meta(ge=0)] = 0


class Anchors(msgspec.Struct, frozen=True, array_like=True):
    """A router's description of a prompt. See `cache_report`."""

    hashes: Annotated[tuple[int, ...], Meta(min_length=1, max_length=128)]
    ends: Annotated[tuple[Place, ...], Meta(max_length=128)]  # how many of the prompt's bytes each one covers
    size: Annotated[int, Meta(gt=0)]
    conversation: int | None = None
    is_follow_up: bool = False


class Outcome(StrEnum):
    WRITTEN = "written"
    CANCELLED = "cancelled"  # by decode, or by the router
    ABORTED = "aborted"  # prefill's request ended early
    MISMATCH = "mismatch"
    WRITE_FAILED = "write_failed"
    EXPIRED = "expired"
    PEER_GONE = "peer_gone"
    REFUSED = "refused"  # malformed parameters, an id that is in use, an unknown ticket, or too much in quarantine
    UNREACHABLE = "unreachable"  # one engine could not shake hands with the other


class _Message(msgspec.Struct, frozen=True, tag=True):
    since_version: ClassVar[int] = OLDEST_VERSION


class Want(_Message, frozen=True):
    handoff: Name
    prompt: Prompt


class Offer(_Message, frozen=True):
    handoff: Name
    ticket: int


class Register(_Message, frozen=True):
    handoff: Name
    ticket: int
    blocks: Blocks
    notify: Name  # what the write's notification must carry


class Advancing(_Message, frozen=True):
    """Answers a Register: the writes are making progress, so decode should keep waiting."""

    handoff: Name
    ticket: int


class Cached(_Message, frozen=True):
    """Goes out ahead of the last write, and only once. If it is lost or late, the usage shows no token as cached."""

    since_version: ClassVar[int] = CACHED_VERSION
    handoff: Name
    ticket: int
    counts: CacheCounts


class FirstToken(_Message, frozen=True):
    """Goes out with the last write, and only once. If it is lost or late, decode samples a token of its own."""

    handoff: Name
    ticket: int
    token: SampledToken


class Cancel(_Message, frozen=True):
    handoff: Name
    ticket: int | None  # none if decode never registered


class Closed(_Message, frozen=True):
    handoff: Name
    ticket: int | None
    outcome: Outcome


# The next three are for `moves`. They go only to peers that a router has named as able to move prefixes.


class Ask(_Message, frozen=True):
    handoff: Name
    hashes: Hashes
    first: Place  # the borrower has the blocks before this one
    conversation: int | None  # whose copy the lender may give up afterwards


class Found(_Message, frozen=True):
    handoff: Name
    ranges: Ranges  # none if it has nothing to lend


class Bequest(_Message, frozen=True):
    handoff: Name
    hashes: Hashes
    anchors: Anchors
    prompt_tokens: Place


class Ping(_Message, frozen=True):
    """Asks for nothing. If another process has the address by now, it answers NotMe."""


class NotMe(_Message, frozen=True):
    """The answer to any message that was meant for an earlier process at this address."""

    meant_for: Peer


Message = (
    Want | Offer | Register | Advancing | Cached | FirstToken | Cancel | Closed | Ask | Found | Bequest | Ping | NotMe
)


class Container(msgspec.Struct, frozen=True):
    """Identifies a peer's container, so that Kubernetes' report of its end can be matched to the peer."""

    pod_uid: str = ""
    running_at: float = 0.0
    other_pod_uids: tuple[str, ...] = ()  # where more of its ranks run, and could write from


class Envelope(msgspec.Struct, frozen=True):
    sender: Peer
    container: Container
    to: Peer
    message: Message
    version: Annotated[int, Meta(ge=OLDEST_VERSION)]
