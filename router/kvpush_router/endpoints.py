"""The routes that clients may use, and the rule for each. No other route of an engine is exposed."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    path: str
    method: str = "POST"
    prompt_fields: tuple[str, ...] = ()  # none for a route that generates nothing
    prefill_fields: Mapping[str, object] = field(default_factory=dict)  # what makes the prefill leg stop at once
    named_events: bool = False  # its stream has `event:` lines
    preamble_events: tuple[bytes, ...] = ()  # streamed before the engine has done anything
    stores_responses: bool = False  # its id is in the body, and later requests may refer to it

    @property
    def generates(self) -> bool:
        return bool(self.prompt_fields)


COMPLETIONS = Endpoint("/v1/completions", prompt_fields=("prompt",), prefill_fields={"max_tokens": 1})
CHAT = Endpoint(
    "/v1/chat/completions", prompt_fields=("tools", "documents", "messages"), prefill_fields={"max_tokens": 1}
)
RESPONSES = Endpoint(
    "/v1/responses",
    prompt_fields=("tools", "instructions", "input"),
    prefill_fields={"max_output_tokens": 1, "store": False},
    named_events=True,
    preamble_events=(b"event: response.created", b"event: response.in_progress"),
    stores_responses=True,
)
MESSAGES = Endpoint(
    "/v1/messages", prompt_fields=("tools", "system", "messages"), prefill_fields={"max_tokens": 1}, named_events=True
)

ENDPOINTS = (
    COMPLETIONS,
    CHAT,
    RESPONSES,
    MESSAGES,
    Endpoint("/v1/responses/{response_id:resp_[0-9a-f]+}", "GET", named_events=True),
    Endpoint("/v1/responses/{response_id:resp_[0-9a-f]+}/cancel"),
    Endpoint("/v1/messages/count_tokens"),
    Endpoint("/v1/models", "GET"),
    Endpoint("/tokenize"),
    Endpoint("/detokenize"),
    Endpoint("/version", "GET"),
)
