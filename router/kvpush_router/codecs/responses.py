"""The codecs of OpenAI's /v1/responses, and of the routes that read or cancel a stored response.

vLLM stores a response only on the engine that made it. The router therefore sets each response's id to its attempt's
id, which begins with a hash of that endpoint's name. Any router can then find the endpoint from the id alone.
"""

from typing import ClassVar

from msgspec import Raw

from kvpush_router.codecs.base import Codec, GeneratingCodec, Json, Prompt, copy_details
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.conversation import read_conversation
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.json_size import has_more_values
from kvpush_router.codecs.raw_json import Fields, as_object, as_word, objects_in
from kvpush_router.codecs.sse import Event
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.settings import MAX_MESSAGE_VALUES

ID_PREFIX = "resp_"
BUILT_IN_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")  # which vLLM itself may run


class _ResponsesEvents(Codec):
    error_event_name: ClassVar = b"error"

    def is_error(self, event: Event) -> bool:
        return event.name in (self.error_event_name, b"response.failed")


class StoredResponseCodec(_ResponsesEvents):
    def read(self, body: Body, envelope: Envelope) -> RequestFacts:
        facts = super().read(body, envelope)
        facts.stored_id = _attempt_id(envelope.path_parameters["response_id"])
        return facts


class ResponsesCodec(_ResponsesEvents, GeneratingCodec):
    def read(self, body: Body, envelope: Envelope) -> RequestFacts:
        facts = super().read(body, envelope)
        facts.stored_id = _attempt_id(body.value("previous_response_id"))
        facts.may_be_stored = body.value("store") is not False
        facts.is_background = bool(body.value("background"))
        return facts

    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body, ("tools", "instructions"), "input")

    def needs_one_engine(self, body: Body) -> bool:
        """Adds the requests that use one engine's store, and built-in tools, which generate several times."""
        has_built_in_tool = _has_built_in_tool(body.fields.get("tools")) or _adds_built_in_tool(
            body.fields.get("input")
        )
        uses_store = bool(body.value("background") or body.value("previous_response_id"))
        return super().needs_one_engine(body) or uses_store or has_built_in_tool

    def answer_fields(self, leg_fields: Fields, attempt_id: str) -> Json:
        return super().answer_fields(leg_fields, attempt_id) | {"request_id": ID_PREFIX + attempt_id}

    def stop_after_one_token(self) -> Json:
        return {"max_output_tokens": 1, "store": False}

    def is_preamble(self, event: Event) -> bool:
        return event.name in (b"response.created", b"response.in_progress")

    def is_aborted(self, answer: bytes) -> bool:
        if b'"cancelled"' not in answer:
            return False
        fields = as_object(answer) or {}
        return as_word((as_object(fields.get("response")) or fields).get("status")) == "cancelled"

    def correct_usage(self, answer: Json, prefill_usage: Json) -> None:
        response = answer.get("response", answer)  # an event wraps the response
        if isinstance(response, dict):
            copy_details(prefill_usage, response.get("usage"), "input_tokens_details")


def _attempt_id(response_id: object) -> str | None:
    return response_id.removeprefix(ID_PREFIX) if isinstance(response_id, str) else None


def _has_built_in_tool(tools: Raw | None) -> bool:
    """Very many are left unread, and may have one."""
    if tools and has_more_values(tools, MAX_MESSAGE_VALUES):
        return True
    return any(as_word(tool.get("type")) in BUILT_IN_TOOLS for tool in objects_in(tools))


def _adds_built_in_tool(items: Raw | None) -> bool:
    """An item of the input can bring tools too."""
    if not items or b"additional_tools" not in bytes(items):
        return False
    is_too_long = has_more_values(items, MAX_MESSAGE_VALUES)
    return is_too_long or any(_has_built_in_tool(item.get("tools")) for item in objects_in(items))
