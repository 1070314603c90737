"""The codecs of OpenAI's /v1/responses, and of the routes that read or cancel a stored response.

vLLM stores a response only on the engine that made it. The router therefore sets each response's id to its attempt's
id, which begins with a hash of that endpoint's name. Any router can then find the endpoint from the id alone.
"""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import Codec, GeneratingCodec, Json, Prompt, copy_details
from kvpush_router.api.codecs.conversation import Media, media_in_openai_parts, read_conversation
from kvpush_router.api.raw_json import Fields, objects_in
from kvpush_router.execution.sse import Event
from kvpush_router.scheduling.request import RequestFacts

ID_PREFIX = "resp_"


class _ResponsesEvents(Codec):
    error_event_name: ClassVar = b"error"

    def is_error(self, event: Event) -> bool:
        return event.name in (self.error_event_name, b"response.failed")


class StoredResponseCodec(_ResponsesEvents):
    def read(self, body: Body, path_parameters: Mapping[str, str]) -> RequestFacts:
        facts = super().read(body, path_parameters)
        facts.stored_id = _attempt_id(path_parameters["response_id"])
        return facts


class ResponsesCodec(_ResponsesEvents, GeneratingCodec):
    def read(self, body: Body, path_parameters: Mapping[str, str]) -> RequestFacts:
        facts = super().read(body, path_parameters)
        facts.stored_id = _attempt_id(body.value("previous_response_id"))
        return facts

    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body.joined("tools", "instructions"), body.fields.get("input"), _media_in)

    def needs_one_engine(self, body: Body) -> bool:
        """Adds the requests that use one engine's store, and built-in tools, which generate several times."""
        tools = body.value("tools")
        has_built_in_tool = isinstance(tools, list) and not all(map(_is_function, tools))
        uses_store = bool(body.value("background") or body.value("previous_response_id"))
        return super().needs_one_engine(body) or uses_store or has_built_in_tool

    def answer_fields(self, body: Body, attempt_id: str) -> Json:
        return super().answer_fields(body, attempt_id) | {"request_id": ID_PREFIX + attempt_id}

    def stop_after_one_token(self) -> Json:
        return {"max_output_tokens": 1, "store": False}

    def is_preamble(self, event: Event) -> bool:
        return event.name in (b"response.created", b"response.in_progress")

    def correct_usage(self, answer: Json, prefill_usage: Json) -> None:
        response = answer.get("response", answer)  # an event wraps the response
        if isinstance(response, dict):
            copy_details(prefill_usage, response.get("usage"), "input_tokens_details")


def _attempt_id(response_id: object) -> str | None:
    return response_id.removeprefix(ID_PREFIX) if isinstance(response_id, str) else None


def _is_function(tool: object) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "function"


def _media_in(item: Fields) -> Iterator[Media]:
    """Looks in a message's content, and in the output of a tool call."""
    return media_in_openai_parts([*objects_in(item.get("content")), *objects_in(item.get("output"))])
