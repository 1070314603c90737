"""How routers learn what each endpoint has cached, with no tokenizer and without any prompt leaving its engine.

A router sends each request with a few *anchors*: hashes of the prompt's first bytes, up to several lengths. Every
router computes the same ones. The endpoint ties each anchor to the KV block at that place, and reports the anchors
whose blocks it still has. See `engine.cache_ledger`.
"""

from typing import Annotated

import msgspec

from kvpush_connector.handoff.messages import Peer
from kvpush_connector.load_report import Count

VERSION_HEADER = "X-KVPush-Cache-Version"  # with the identity route: asks for the changes since that version
MOST_ANCHORS = 4096  # that an endpoint keeps
MOST_HEIRS = 64
LIVE_SECONDS = 300  # for which a session counts as live after its last request


class CacheReport(msgspec.Struct, frozen=True, omit_defaults=True):
    version: Count = 0
    is_whole: bool = False  # the router asked for too old a version, so it must forget what it knows
    added: tuple[int, ...] = ()
    evicted: tuple[int, ...] = ()


class Heir(msgspec.Struct, frozen=True):
    """An endpoint that can take over the sessions of one that drains."""

    peer: Peer
    room_tokens: Count


class HandOver(msgspec.Struct, frozen=True, tag=True):
    """Names an endpoint's heirs. It does nothing until that endpoint drains."""

    heirs: Annotated[tuple[Heir, ...], msgspec.Meta(max_length=MOST_HEIRS)]
