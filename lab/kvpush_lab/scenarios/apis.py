"""How the scenarios write a request in each of the four APIs, and read its answer."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kvpush_lab.engines import Model

Json = dict[str, Any]


class Api(StrEnum):
    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"

    def body(self, prompt: str | list[int], max_tokens: int, is_streamed: bool) -> Json:
        """Only completions take token ids."""
        body: Json = {"temperature": 0, "stream": is_streamed}
        if self is Api.RESPONSES:
            return body | {"input": prompt, "max_output_tokens": max_tokens}
        body["max_tokens"] = max_tokens
        if self is Api.MESSAGES:
            body["model"] = Model.PACED.served_name  # the one API that needs it
        elif is_streamed:
            body["stream_options"] = {"include_usage": True}
        if self is Api.COMPLETIONS:
            return body | {"prompt": prompt, "return_token_ids": not isinstance(prompt, str)}
        return body | {"messages": [{"role": "user", "content": prompt}]}


@dataclass
class Answer:
    """What a client makes of a whole answer, or of a stream's events."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)  # if the prompt was token ids
    prompt_tokens: int = 0
    output_tokens: int = 0
    ids: set[str] = field(default_factory=set)  # there should be one

    def add(self, event: Json) -> None:
        whole = event.get("response") or event.get("message") or event
        if "id" in whole:
            self.ids.add(whole["id"])
        usage = whole.get("usage") or {}
        self.prompt_tokens = usage.get("prompt_tokens") or usage.get("input_tokens") or self.prompt_tokens
        self.output_tokens = usage.get("completion_tokens") or usage.get("output_tokens") or self.output_tokens
        for choice in event.get("choices", ()):
            self.tokens += choice.get("token_ids") or ()
            self.text += choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        delta = event.get("delta", "")
        self.text += delta if isinstance(delta, str) else delta.get("text", "")
        for item in (event, *event.get("output", ())):
            self.text += "".join(part["text"] for part in item.get("content") or ())
