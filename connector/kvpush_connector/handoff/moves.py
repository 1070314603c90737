"""What both ends of a *move* agree on. A move pushes a cached prefix from any endpoint to another.

    borrower                              lender
      │ ◄─────── Bequest(hashes, anchors) ─ │   only from a lender that drains. Otherwise a request names the lender
      │ ── Ask(hashes, first) ──────────► │   repeated
      │ ◄──────────────── Found(ranges) ─ │   it has pinned those blocks, and no step is still computing them
      │ ═════════ a handoff ═════════════ │   with the borrower as decode, so the same rule keeps it safe

Blocks are matched by their hashes, and never by a length. They land in the borrower's prefix cache, and belong to no
request. So a move that fails costs only time: the request that waited for it computes its prompt.
"""

import hashlib
import secrets
from collections.abc import Sequence

from kvpush_connector.handoff.messages import Prompt, Ranges

MOVE_PREFIX = "move/"  # of its handoff's id
SLOTS_FOR_LENDERS = 96  # of NIXL's peer slots. The rest are kept for handoffs


def new_move_id() -> str:
    return MOVE_PREFIX + secrets.token_hex(12)


def is_move(handoff: str) -> bool:
    return handoff.startswith(MOVE_PREFIX)


def length_of(ranges: Ranges) -> int:
    """The blocks of the cache group that has the most."""
    return max((stop - start for start, stop in ranges), default=0)


def describe_move(hashes: Sequence[bytes], ranges: Ranges, block_tokens: int) -> Prompt:
    """What each end takes the blocks to hold. The handoff goes ahead only if they agree."""
    digest = hashlib.sha256(repr((ranges, block_tokens)).encode())
    digest.update(b"".join(hashes[: max(stop for _, stop in ranges)]))
    return Prompt(length_of(ranges) * block_tokens, digest.digest())
