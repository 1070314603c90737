"""Reads a request's JSON once, and writes each leg's copy of it.

Only the top level is parsed. Every value stays the client's own bytes, so key order, number formats and unknown
fields reach the engines untouched.
"""

import codecs
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from kvpush_router.endpoints import COMPLETIONS, Endpoint
from kvpush_router.errors import Refusal
from kvpush_router.prefixes import Prefix, read_prefix
from kvpush_router.settings import MAX_JSON_DEPTH

Fields = dict[str, msgspec.Raw]
_decode_fields = msgspec.json.Decoder(Fields).decode

BYTES_PER_TOKEN = 4
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")  # they choose where an engine connects
NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "stream_options")
# Each asks for several sequences, for the prompt's own logits, or for state that one engine keeps.
ONE_ENGINE_FLAGS = ("use_beam_search", "background", "previous_response_id", "prompt_embeds")

_REMOTE_MEDIA = re.compile(rb'"(?:url|(?:image|video|audio|file)_url)"\s*:\s*"(?!data:)')
_INLINE_MEDIA = re.compile(rb'(?:;base64,|"data"\s*:\s*")[^"]{256,}')
_TOKEN_IDS = re.compile(rb"\[\s*(?:\[\s*)?\d")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


class Body:
    def __init__(self, endpoint: Endpoint, raw: bytes) -> None:
        self.endpoint, self.size = endpoint, len(raw)
        self._fields = _parse(raw) if raw or endpoint.generates else {}
        for name in (*TRANSFER_FIELDS, "request_id"):
            self._fields.pop(name, None)
        if isinstance(extra := self.value("vllm_xargs"), dict):
            kept = {name: value for name, value in extra.items() if name not in TRANSFER_FIELDS}
            self._fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(kept))
        self.prompt = b"".join(self._fields.get(name, b"") for name in endpoint.prompt_fields)
        self._has_parts = endpoint is not COMPLETIONS  # which may be media

    def value(self, name: str) -> Any:
        try:
            return msgspec.json.decode(self._fields[name]) if name in self._fields else None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refusal(400, f"The field {name} is not valid JSON: {error}") from error

    def estimate_tokens(self) -> int:
        """The router has no tokenizer; deadlines and load need only the order of magnitude."""
        if _TOKEN_IDS.match(self.prompt):
            return self.prompt.count(b",") + 1
        media = (
            sum(found.end() - found.start() for found in _INLINE_MEDIA.finditer(self.prompt)) if self._has_parts else 0
        )
        return (len(self.prompt) - media) // BYTES_PER_TOKEN + 1

    def prefix(self) -> Prefix:
        return read_prefix(self.prompt, b"".join(self._fields.get(name, b"") for name in ("model", "cache_salt")))

    def can_split(self) -> bool:
        """Whether this is one sequence, whose prompt both engines are sure to build alike."""
        return not (
            any(self.value(name) not in (None, 1) for name in ("n", "best_of"))
            or any(self.value(name) for name in self._fields.keys() & ONE_ENGINE_FLAGS)
            or self.value("prompt_logprobs") is not None
            or (self.value("echo") and (self.value("logprobs") is not None or self.value("max_tokens") == 0))
            or self._has_several_prompts()
            or self._runs_tools_on_the_engine()
            or (self._has_parts and _REMOTE_MEDIA.search(self.prompt))  # two fetches may differ
        )

    def for_prefill(self, request_id: str, transfer: Mapping[str, object]) -> bytes:
        kept = {name: value for name, value in self._fields.items() if name not in NOT_FOR_PREFILL}
        return self._encode({**kept, **self.endpoint.prefill_fields, "stream": False}, request_id, transfer)

    def for_answer(self, request_id: str, transfer: Mapping[str, object] | None = None) -> bytes:
        return self._encode(dict(self._fields), request_id, transfer)

    def _encode(self, fields: dict[str, object], request_id: str, transfer: Mapping[str, object] | None) -> bytes:
        if self.endpoint.stores_responses:
            fields["request_id"] = f"resp_{request_id}"
        if transfer:
            fields["kv_transfer_params"] = transfer
        return msgspec.json.encode(fields)

    def _has_several_prompts(self) -> bool:
        if self.endpoint is not COMPLETIONS or not self.prompt.startswith(b"["):
            return False
        if self.prompt[1:].lstrip()[:1].isdigit():
            return False  # one prompt, as token ids
        return len(msgspec.json.decode(self.prompt, type=list[msgspec.Raw])) != 1

    def _runs_tools_on_the_engine(self) -> bool:
        """Built-in tools turn one response into several generations."""
        tools = self.value("tools") if self.endpoint.stores_responses else None
        return isinstance(tools, list) and any(not isinstance(t, dict) or t.get("type") != "function" for t in tools)


def _parse(raw: bytes) -> Fields:
    too_deep = f"The request's JSON is nested more than {MAX_JSON_DEPTH} levels deep."
    try:
        fields = _decode_fields(raw.removeprefix(codecs.BOM_UTF8))
    except RecursionError as error:
        raise Refusal(400, too_deep) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"The request's body is not a JSON object: {error}") from error
    if _is_too_deep(raw):
        raise Refusal(400, too_deep)
    return fields


def _is_too_deep(valid_json: bytes) -> bool:
    if valid_json.count(b"[") + valid_json.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).split(b'"')[::2])
    for _ in range(MAX_JSON_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # peels one level
    return bool(brackets)
