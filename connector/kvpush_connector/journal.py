"""How an engine tells a router whose fault an error is, and gives it what another engine needs to resume a stream.

The router asks with `WATCH_HEADER`. A whole answer then names any fault in `FAULT_HEADER`. A stream has sent its
headers by that time, so it carries *marks*: SSE comments that the router removes.

    OPEN   events  STEP  events  STEP  ...  events  END      a journalled stream
    OPEN   events  STEP  FAULT  ...                          one that failed
           events  ...   FAULT  ...                          one with no journal

A step is one output of the engine, with the events that it caused. After OPEN, the router passes events on only when
a mark other than FAULT follows them, and keeps each STEP. So the client has seen exactly the steps in the *journal*,
wherever the stream is cut. The last output has no STEP, which means that a finished answer is never continued.
Any stream may have a RECEIPT before its last events. See `receipt`.

To resume, the router sends the request again, with the journal in `kv_transfer_params`. The new engine replays those
steps through its detokenizer and parsers, drops their events, and generates on as if it had preempted the request.

Engines outlive upgrades. A later version may add kinds of mark and trailing fields, and changes nothing else.
"""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

WATCH_HEADER = "X-KVPush-Watch"
FAULT_HEADER = "X-KVPush-Fault"
EARLY_END_HEADER = "X-KVPush-Early-End"  # on a whole answer of one token, which may be prefill's

# JSON escapes every line break, so no text of a model or a user can hold these bytes.
MARK_START, MARK_END = b"\n:kvpush ", b"\n\n"
OPEN, STEP, KEEP_ALIVE, END, FAULT, RECEIPT = b"O", b"S", b"K", b"E", b"F", b"R"

TokenId = Annotated[int, Meta(ge=0)]
Logprob = tuple[TokenId, float, int | None, str | None]  # a token, its logprob, its rank and its text


class Watch(StrEnum):
    """What the router asks an engine for."""

    FAULTS = "faults"
    JOURNAL = "journal"  # and faults


class Fault(StrEnum):
    """Why an engine did not finish an answer."""

    REQUEST = "request"  # any engine would fail in the same way
    HANDOFF = "handoff"  # its KV did not arrive
    DECLINED = "declined"  # the engine is well, but will not serve this request: its queue is full, for example
    DRAINING = "draining"
    CRASHED = "crashed"  # its core died


class Opening(msgspec.Struct, array_like=True):
    """What the first engine knew of the prompt."""

    digest: bytes  # a resuming engine must build the same prompt, and a chat template can hold the date
    cached_tokens: int | None
    cache_creation_tokens: int | None


class Step(msgspec.Struct, array_like=True, omit_defaults=True):
    tokens: Annotated[list[TokenId], Meta(min_length=1)]
    events: int  # how many it caused
    ids: list[str] = []  # the random ids and the times that those events were the first to show
    logprobs: list[list[Logprob]] = []  # for each token, if the request asks for them
    opening: Opening | None = None  # in the first step


def mark(kind: bytes, payload: bytes = b"") -> bytes:
    return MARK_START + kind + payload + MARK_END


def check_resumed_tokens(tokens: object, vocabulary_size: int, most_tokens: int) -> list[int]:
    """Returns the tokens of a journal, or raises ValueError. A bad one would kill the engine's core."""
    checked = msgspec.convert(tokens, list[TokenId])
    if not 0 < len(checked) < most_tokens:
        raise ValueError(f"it has {len(checked)} tokens, and this engine would have stopped at {most_tokens}")
    if max(checked) >= vocabulary_size:
        raise ValueError("it has a token that is not in the vocabulary")
    return checked
