"""What an engine tells a router about a request that has ended: its tokens, and where its time went.

A whole answer has it in `RECEIPT_HEADER`, and a stream in a mark before its last events. See `journal`. If the client
leaves before that, the router asks for it at `contract.RECEIPT_ROUTE`.
"""

from typing import Annotated

import msgspec

from kvpush_connector.load_report import Seconds

RECEIPT_HEADER = "X-KVPush-Receipt"
CLIENT_ID_HEADER = "X-KVPush-Client-Id"  # the client's own id for the request, which the engine only logs
# In the `kv_transfer_params` of an output, where decode's core puts a `KvWait` for its API server.
KV_WAIT_PARAMETER = "kv_wait"
MOVED_PARAMETER = "moved_tokens"  # likewise

Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class KvWait(msgspec.Struct, frozen=True, array_like=True):
    """Both times are counted from the request's arrival in decode's core."""

    until_room: Seconds  # then it had blocks for the KV to be written to
    until_landed: Seconds


class Steps(msgspec.Struct, frozen=True, array_like=True):
    """vLLM's own times."""

    waited: Seconds  # from the request's arrival in the core until its first step
    first: Seconds  # from then until that engine's first token


class Receipt(msgspec.Struct, frozen=True, array_like=True):
    prompt_tokens: Count = 0
    answer_tokens: Count = 0  # with those of the journal, if it resumed a stream
    steps: Steps | None = None
    kv_wait: KvWait | None = None
    cached_tokens: Count | None = None  # of its prompt, that no engine computed for it
    moved_tokens: Count = 0  # those of them that came from another endpoint's cache


_decode = msgspec.json.Decoder(Receipt).decode


def read_receipt(json: bytes | bytearray | None) -> Receipt | None:
    """A receipt is only for the record, so one that cannot be read fails no request."""
    try:
        return _decode(json) if json else None
    except msgspec.DecodeError:
        return None
