"""Reads what a handoff needs from a request: its transfer parameters, and a digest of its prompt."""

import hashlib
import re
from array import array
from typing import Any

import msgspec

from kvpush_connector.handoff.messages import Host, Name, Peer, Port, Prompt, Ranks

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")  # which vLLM adds to the id that a request came with


class PrefillParams(msgspec.Struct):
    handoff_id: Name | None = None


class DecodeParams(msgspec.Struct):
    remote_engine_id: Name
    remote_host: Host
    remote_port: Port
    tp_size: Ranks
    handoff_id: Name | None = None
    local_below: int = 0  # with fewer uncached tokens than this, decode computes them itself

    @property
    def prefill(self) -> Peer:
        return Peer(self.remote_engine_id, self.remote_host, self.remote_port, self.tp_size)


def handoff_id(params: PrefillParams | DecodeParams, request_id: str) -> str:
    """With no id of its own, a handoff goes by the request's, as with vLLM's stock connector."""
    return msgspec.convert(params.handoff_id or _RANDOM_SUFFIX.sub("", request_id), Name)


def describe_prompt(request: Any) -> Prompt:
    """Covers all that the KV depends on, beyond what the pairing key covers."""
    tokens = request.prompt_token_ids or ()
    adapter = request.lora_request
    context = (
        adapter and (adapter.lora_name, adapter.lora_path),
        [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in request.mm_features or ()],
        request.cache_salt,
    )
    digest = hashlib.sha256(ascii(context).encode() + b"\0")
    digest.update(array("q", tokens))
    return Prompt(len(tokens), digest.digest())
