"""The routes of vLLM that clients may use, each with its codec. No other route of an engine is exposed."""

from dataclasses import dataclass

from kvpush_router.api.codecs.base import Codec
from kvpush_router.api.codecs.chat import ChatCodec
from kvpush_router.api.codecs.completions import CompletionsCodec
from kvpush_router.api.codecs.messages import MessagesCodec
from kvpush_router.api.codecs.responses import ResponsesCodec, StoredResponseCodec


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # as an aiohttp pattern
    codec: Codec


COMPLETIONS = Route("POST", "/v1/completions", CompletionsCodec())
CHAT = Route("POST", "/v1/chat/completions", ChatCodec())
RESPONSES = Route("POST", "/v1/responses", ResponsesCodec())
MESSAGES = Route("POST", "/v1/messages", MessagesCodec())

ROUTES = (
    COMPLETIONS,
    CHAT,
    RESPONSES,
    MESSAGES,
    Route("GET", "/v1/responses/{response_id:resp_[0-9a-f]+}", StoredResponseCodec()),
    Route("POST", "/v1/responses/{response_id:resp_[0-9a-f]+}/cancel", StoredResponseCodec()),
    Route("POST", "/v1/messages/count_tokens", Codec()),
    Route("GET", "/v1/models", Codec()),
    Route("POST", "/tokenize", Codec()),
    Route("POST", "/detokenize", Codec()),
    Route("GET", "/version", Codec()),
)
