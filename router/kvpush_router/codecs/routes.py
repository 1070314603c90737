"""The routes of vLLM that clients may use, each with its codec. `withheld` has all the others."""

import re
from dataclasses import dataclass
from functools import cached_property

from kvpush_router.codecs.base import Codec
from kvpush_router.codecs.chat import ChatCodec
from kvpush_router.codecs.completions import CompletionsCodec
from kvpush_router.codecs.invocations import InvocationsCodec
from kvpush_router.codecs.messages import MessagesCodec
from kvpush_router.codecs.models import ModelCodec, ModelsCodec
from kvpush_router.codecs.one_engine import OneEngineCodec
from kvpush_router.codecs.responses import ResponsesCodec, StoredResponseCodec


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # as an aiohttp pattern
    codec: Codec
    engine_path: str | None = None  # if it is not the client's

    @cached_property
    def label(self) -> str:
        return re.sub(r":[^}]*", "", self.path)

    def matches(self, path: str) -> bool:
        return bool(re.fullmatch(re.sub(r"\{\w+:([^}]*)\}", r"\1", self.path), path))


COMPLETIONS = Route("POST", "/v1/completions", CompletionsCodec())
CHAT = Route("POST", "/v1/chat/completions", ChatCodec())
RESPONSES = Route("POST", "/v1/responses", ResponsesCodec())
MESSAGES = Route("POST", "/v1/messages", MessagesCodec())

ROUTES = (
    COMPLETIONS,
    CHAT,
    RESPONSES,
    MESSAGES,
    Route("POST", "/invocations", InvocationsCodec()),
    Route("POST", "/v1/chat/completions/batch", OneEngineCodec()),
    Route("POST", "/v1/decisions", OneEngineCodec()),
    Route("POST", "/v1/systemone", OneEngineCodec()),
    Route("POST", "/generative_scoring", OneEngineCodec()),
    Route("GET", "/v1/responses/{response_id:resp_[0-9a-f]+}", StoredResponseCodec()),
    Route("POST", "/v1/responses/{response_id:resp_[0-9a-f]+}/cancel", StoredResponseCodec()),
    Route("POST", "/v1/messages/count_tokens", Codec()),
    Route("GET", "/v1/models", ModelsCodec()),
    Route("GET", "/v1/models/{model:.+}", ModelCodec(), engine_path="/v1/models"),
    Route("GET", "/tokenizer_info", Codec()),
    Route("POST", "/tokenize", Codec()),
    Route("POST", "/detokenize", Codec()),
    Route("GET", "/version", Codec()),
)
