"""The interface of a codec, with the behaviour that most of the APIs share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Raw

from kvpush_router.codecs.body import Body
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.raw_json import NULL, Fields, as_code, as_object
from kvpush_router.codecs.sse import Event
from kvpush_router.errors import BadRequest
from kvpush_router.scheduling.prefixes import Turn, hash_prefix
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.settings import MAX_COPIED_TOKENS, MAX_SEQUENCES

BYTES_PER_TOKEN = 4
NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "stream_options")
# All the fields that a codec may change for a leg. The rest of a body is shared by its legs.
LEG_FIELDS = (*NOT_FOR_PREFILL, "max_tokens", "max_output_tokens", "store", "stream")
MAX_READ_BYTES = 8 * 2**20  # of a prompt that are parsed or hashed, which is more than any model's context
Json = dict[str, Any]


class Codec:
    """Passes a request through unchanged. It serves the routes that generate nothing, and is the base of the others."""

    generates: ClassVar = False
    streams: ClassVar = False  # if the body asks for that
    lists_models: ClassVar = False
    error_event_name: ClassVar = b""  # the `event:` line of an error in this API's streams
    cache_field: ClassVar = b'"cached_tokens"'  # an answer that does not hold these bytes has no cache figures

    def read(self, body: Body, envelope: Envelope) -> RequestFacts:
        """Raises BadRequest."""
        return RequestFacts(tokens=0, generates=False, can_split=False)

    def answer_fields(self, leg_fields: Fields, attempt_id: str) -> Json:
        """Takes the client's `LEG_FIELDS`, and returns those for the engine that answers."""
        return dict(leg_fields)

    def prefill_fields(self, leg_fields: Fields, attempt_id: str) -> Json:
        """Returns the fields that make an engine compute the prompt and stop."""
        fields = self.answer_fields(leg_fields, attempt_id)
        for name in NOT_FOR_PREFILL:
            fields.pop(name, None)
        return fields | self.stop_after_one_token() | {"stream": False}

    def stop_after_one_token(self) -> Json:
        return {"max_tokens": 1}

    def select(self, answer: bytes, path_parameters: Mapping[str, str]) -> bytes:
        """Returns the part of a good, whole answer that the client has asked for. Raises BadRequest."""
        return answer

    def is_preamble(self, event: Event) -> bool:
        """Whether an engine sends this event before it has done any work."""
        return False

    def is_aborted(self, answer: bytes) -> bool:
        """Whether the engine stopped the request short, as one that is shutting down does, with the status 200."""
        return self.generates and b'"finish_reason":"abort"' in answer

    def is_error(self, event: Event) -> bool:
        return bool(event.name) and event.name == self.error_event_name

    def is_engine_error(self, event: Event) -> bool:
        """Whether the event is an error, other than one whose code is a 4xx."""
        fields = as_object(event.data) or {}
        error = fields.get("error", NULL)
        if error == NULL and not self.is_error(event):
            return False
        return not 400 <= (as_code((as_object(error) or fields).get("code")) or 500) < 500

    def correct_usage(self, answer: Json, prefill_usage: Json) -> None:
        """Puts prefill's cache figures into an answer or an event. Decode counts the KV that it was sent as cached."""
        copy_details(prefill_usage, answer.get("usage"), "prompt_tokens_details")


@dataclass(slots=True)
class Prompt:
    parts: Sequence[Raw | bytes]  # all that shapes the prompt, in the order that a model reads it
    tokens: int  # an estimate: the router has no tokenizer, and load and deadlines need only the order of magnitude
    turns: Sequence[Turn] = ()
    count: int = 1  # of a list of prompts
    is_one: bool = True  # it is sure to make one sequence
    is_fixed: bool = True  # two engines are sure to build it alike
    cites_media: bool = False


class GeneratingCodec(Codec, ABC):
    generates: ClassVar = True
    streams: ClassVar = True
    # The fields that hold its prompts. An engine copies all the others for each sequence.
    prompt_fields: ClassVar[Sequence[str]] = (
        *("prompt", "prompt_embeds", "messages", "input"),
        *("tools", "system", "instructions", "documents"),
    )

    @abstractmethod
    def read_prompt(self, body: Body) -> Prompt: ...

    def read(self, body: Body, envelope: Envelope) -> RequestFacts:
        prompt = self.read_prompt(body)
        session = envelope.session and f"{envelope.tenant} ".encode() + envelope.session
        salt = envelope.anchors_key + _start_of(body.parts("model", "cache_salt"))
        prefix = hash_prefix(_start_of(prompt.parts), prompt.turns, salt, size_of(prompt.parts), session)
        is_portable = prompt.is_one and not self.needs_one_engine(body)
        return RequestFacts(
            prompt.tokens,
            prefix,
            can_split=is_portable and prompt.is_fixed,
            can_resume=is_portable,
            prompts=prompt.count,
            sequences=_count_sequences(body, prompt, self.prompt_fields),
            most_answer_tokens=_most_answer_tokens(body),
            cites_media=prompt.cites_media,
        )

    def needs_one_engine(self, body: Body) -> bool:
        """Whether the request asks for several sequences, or for the prompt's logits, which no handoff carries."""
        return bool(
            body.value("n") not in (None, 1)
            or body.value("best_of") not in (None, 1)
            or body.value("use_beam_search")
            or body.value("prompt_logprobs") is not None
            or (body.value("echo") and (body.value("logprobs") is not None or body.value("max_tokens") == 0))
        )


def _most_answer_tokens(body: Body) -> int | None:
    limits = (body.value(name) for name in ("max_completion_tokens", "max_output_tokens", "max_tokens"))
    return next((each for each in limits if isinstance(each, int) and 0 < each < 2**31), None)


def _count_sequences(body: Body, prompt: Prompt, prompt_fields: Sequence[str]) -> int:
    """Raises BadRequest if an engine could not hold them all. It would die of that, with everyone's requests."""
    try:
        each = max(1, int(float(body.value("n") or 1)))  # vLLM also takes a number in a string
    except (TypeError, ValueError, OverflowError):
        each = 1
    if (sequences := each * prompt.count) > MAX_SEQUENCES:
        raise BadRequest(f"The request asks for more than {MAX_SEQUENCES:,} sequences, over all its prompts.")
    if sequences > 1:
        options = estimate_tokens(size_of(value for name, value in body.fields.items() if name not in prompt_fields))
        if (each - 1) * prompt.tokens + (sequences - 1) * options > MAX_COPIED_TOKENS:
            raise BadRequest(
                f"Each of the request's {sequences:,} sequences copies its prompt and its options, which comes to more"
                f" than {MAX_COPIED_TOKENS:,} tokens. Lower n, or send several requests."
            )
    return sequences


def size_of(parts: Iterable[Sized]) -> int:
    return sum(map(len, parts))


def _start_of(parts: Sequence[Raw | bytes]) -> bytes:
    if size_of(parts) <= MAX_READ_BYTES:
        return b"".join(parts)
    views, room = [], MAX_READ_BYTES
    for part in parts:
        views.append(memoryview(part)[:room])
        room -= len(views[-1])
    return b"".join(views)


def estimate_tokens(text_bytes: int) -> int:
    return text_bytes // BYTES_PER_TOKEN + 1


def copy_details(prefill_usage: Json, usage: object, name: str) -> None:
    """Overwrites the figures in `usage[name]` with prefill's, if both have that object."""
    if isinstance(usage, dict) and isinstance(usage.get(name), dict) and isinstance(prefill_usage.get(name), dict):
        copy_figures(prefill_usage[name], usage[name], usage[name])


def copy_figures(source: Json, target: Json, names: Iterable[str]) -> None:
    target |= {name: source[name] for name in names if name in source and name in target}
