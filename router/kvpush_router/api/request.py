"""A client's request, read once with its route's codec. It implements `execution.request.Request`."""

import random
import re
import secrets
from collections.abc import Mapping

import msgspec
from aiohttp import web

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import Json
from kvpush_router.api.errors import BadRequest
from kvpush_router.api.routes import COMPLETIONS, Route
from kvpush_router.execution.sse import Event
from kvpush_router.settings import MAX_BODY_BYTES

PASSED_HEADERS = ("traceparent", "tracestate", "X-Session-ID", "X-Vllm-Priority", "anthropic-version", "anthropic-beta")
PLAIN_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
TOO_LARGE = f"The request's body is larger than {MAX_BODY_BYTES // 2**20} MiB."


class ApiRequest:
    def __init__(
        self,
        route: Route,
        raw: bytes,
        client_id: str = "",
        target: str | None = None,
        headers: Mapping[str, str] | None = None,
        path_parameters: Mapping[str, str] | None = None,
    ) -> None:
        """Raises BadRequest if the body cannot be read."""
        self.codec, self.method, self.target = route.codec, route.method, target or route.path
        self.headers: Mapping[str, str] = headers or {}
        self.client_id, self.size = client_id, len(raw)
        self._body = Body(raw if raw or self.codec.generates else b"{}")
        self.facts = self.codec.read(self._body, path_parameters or {})
        self.is_streamed = bool(self._body.value("stream"))

    def prefill_body(self, attempt_id: str, transfer: Mapping[str, object]) -> bytes:
        return _encode(self.codec.prefill_fields(self._body, attempt_id), transfer)

    def answer_body(self, attempt_id: str, transfer: Mapping[str, object] | None = None) -> bytes:
        return _encode(self.codec.answer_fields(self._body, attempt_id), transfer)

    def is_preamble(self, event: Event) -> bool:
        return self.codec.is_preamble(event)

    def is_engine_error(self, event: Event) -> bool:
        return self.codec.is_engine_error(event)


def client_id_of(http: web.Request) -> str:
    """Returns the client's X-Request-Id if it is safe to log and to send back, and otherwise a new id."""
    given = http.headers.get("X-Request-Id", "")
    return given if PLAIN_ID.fullmatch(given) else secrets.token_hex(16)


async def read_request(route: Route, http: web.Request, client_id: str, passes_authorization: bool) -> ApiRequest:
    """Reads the body, and keeps the headers that engines may see. Raises BadRequest."""
    if (http.content_length or 0) > MAX_BODY_BYTES:
        raise BadRequest(TOO_LARGE, 413)
    try:
        raw = await http.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise BadRequest(TOO_LARGE, 413) from error
    except web.RequestPayloadError as error:
        raise BadRequest("The request's body is cut short or wrongly encoded.") from error
    passed = (*PASSED_HEADERS, "Authorization") if passes_authorization else PASSED_HEADERS
    headers = {name: value for name in passed if (value := http.headers.get(name)) and value.isascii()}
    return ApiRequest(route, raw, client_id, http.rel_url.raw_path_qs, headers, http.match_info)


def probe_request(tokens: int) -> ApiRequest:
    """Returns a request for one token. Its prompt is random ids, which every vocabulary has and no cache holds."""
    prompt = random.choices(range(100, 1000), k=tokens)
    return ApiRequest(COMPLETIONS, msgspec.json.encode({"prompt": prompt, "max_tokens": 1, "stream": True}), "probe")


def _encode(fields: Json, transfer: Mapping[str, object] | None) -> bytes:
    if transfer:
        fields["kv_transfer_params"] = transfer
    return msgspec.json.encode(fields)
