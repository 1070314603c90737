"""A client's request, once its body has been parsed. It implements `execution.request.Request`."""

import random
import re
import secrets
from collections.abc import Mapping

import msgspec
from aiohttp import web
from msgspec import Raw

from kvpush_router.api.codecs.base import Json
from kvpush_router.api.parsing import Envelope, Summary, encode_fields, parse_body
from kvpush_router.api.routes import COMPLETIONS, Route
from kvpush_router.execution.request import Pieces
from kvpush_router.execution.sse import Event
from kvpush_router.scheduling.prefixes import NO_PREFIX

PRIORITY_HEADER = "X-Vllm-Priority"
PASSED_HEADERS = (
    *("traceparent", "tracestate", "X-Session-ID", "anthropic-version", "anthropic-beta"),
    "X-Amzn-SageMaker-Adapter-Identifier",
)
PLAIN_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)


class ApiRequest:
    goes_first = False

    def __init__(
        self,
        route: Route,
        summary: Summary,
        shared: Pieces,
        client_id: str = "",
        target: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`shared` is the JSON of the fields that all legs share, with no braces."""
        self.codec, self.method, self.target = route.codec, route.method, target or route.path
        self.headers: Mapping[str, str] = headers or {}
        self.client_id, self.facts, self.is_streamed = client_id, summary.facts, summary.is_streamed
        self._leg_fields = {name: Raw(value) for name, value in summary.leg_fields.items()}
        self._shared, self.size = shared, sum(map(len, shared))

    @staticmethod
    def of(route: Route, raw: bytes) -> "ApiRequest":
        """Parses a body on the spot. Raises BadRequest."""
        summary, shared = parse_body(route.codec, raw, Envelope())
        return ApiRequest(route, summary, [b"".join(encode_fields(shared))])

    def prefill_body(self, attempt_id: str, transfer: Mapping[str, object]) -> Pieces:
        return self._encode(self.codec.prefill_fields(self._leg_fields, attempt_id), transfer)

    def answer_body(self, attempt_id: str, transfer: Mapping[str, object] | None = None) -> Pieces:
        return self._encode(self.codec.answer_fields(self._leg_fields, attempt_id), transfer)

    def forget_body(self) -> None:
        self._shared.clear()
        self.facts.prefix = NO_PREFIX

    def is_preamble(self, event: Event) -> bool:
        return self.codec.is_preamble(event)

    def is_engine_error(self, event: Event) -> bool:
        return self.codec.is_engine_error(event)

    def is_aborted(self, answer: bytes) -> bool:
        return self.codec.is_aborted(answer)

    def _encode(self, fields: Json, transfer: Mapping[str, object] | None) -> Pieces:
        if transfer:
            fields["kv_transfer_params"] = transfer
        comma = b"," if fields and any(self._shared) else b""
        return [b"{", *self._shared, comma + msgspec.json.encode(fields)[1:]]


def client_id_of(http: web.Request) -> str:
    """Returns the client's X-Request-Id if it is safe to log and to send back, and otherwise a new id."""
    given = http.headers.get("X-Request-Id", "")
    return given if PLAIN_ID.fullmatch(given) else secrets.token_hex(16)


def priority_in(http: web.Request) -> int | None:
    """As in vLLM, a header that is no number is ignored."""
    try:
        return int(http.headers[PRIORITY_HEADER]) if PRIORITY_HEADER in http.headers else None
    except ValueError:
        return None


def headers_for_engines(http: web.Request, has_keys: bool, has_tenants: bool) -> dict[str, str]:
    """With no key of its own, the router leaves the check to engines that may have one."""
    passed = (*PASSED_HEADERS, *["Authorization"] * (not has_keys), *[PRIORITY_HEADER] * (not has_tenants))
    return {
        name: value for name in passed if (value := http.headers.get(name)) and value.isascii() and value.isprintable()
    }


def probe_request(tokens: int) -> ApiRequest:
    """Returns a request for one token. Its prompt is random ids, which every vocabulary has and no cache holds."""
    prompt = random.choices(range(100, 1000), k=tokens)
    return ApiRequest.of(COMPLETIONS, msgspec.json.encode({"prompt": prompt, "max_tokens": 1, "stream": True}))
