"""Starts an answer on decode from the token that prefill sampled. It does not import vLLM.

Decode sends that token to its API server at once. When the KV has landed, the request goes on like a resumed stream
whose journal has one token, so its penalties and limits count it.

The answer must be distributed exactly as an unsplit one. So whether the token is used never depends on which token it
is: dropping a stop token and sampling again, for example, would make empty answers rarer.
"""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from typing import cast

import msgspec

from kvpush_connector.handoff.messages import SampledToken
from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.request import STOPPED, Request

# The settings with which a token is no more than its id, and moves no state that decode would lack. Any other must be
# at its default, so one that vLLM adds or renames is safe until it is listed here.
PORTABLE_SETTINGS = {
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids", "extra_args"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repetition_detection"),
    *("stop", "stop_token_ids", "ignore_eos", "max_tokens", "min_tokens", "bad_words", "_bad_words_token_ids"),
    *("_eos_token_id", "_all_stop_token_ids", "_stop_token_ids_set", "watermarking", "_watermarking_skipped"),
    *("detokenize", "_detokenize_logprobs", "flat_logprobs", "skip_special_tokens", "spaces_between_special_tokens"),
    *("include_stop_str_in_output", "output_text_buffer_length", "output_kind", "stream_interval"),
    *("skip_clone", "skip_reading_prefix_cache", "routed_experts_prompt_start"),
}
# The two legs differ in these, and they do not change which token is sampled.
LEG_SETTINGS = ("max_tokens", "output_kind", "stream_interval", "skip_clone", "skip_reading_prefix_cache")


def is_portable(sampling: protocols.Sampling) -> bool:
    """A seed is not, because some of vLLM's model runners keep a generator for it, which each token advances."""
    is_seeded = sampling.seed is not None and sampling.temperature > 0
    return not is_seeded and all(getattr(sampling, name) == default for name, default in _others(type(sampling)))


@cache
def _others(settings: type[msgspec.Struct]) -> list[tuple[str, object]]:
    """Returns the name and the default of each setting that is not known to be portable."""
    fields = zip(reversed(settings.__struct_fields__), reversed(settings.__struct_defaults__), strict=False)
    return [(name, default) for name, default in fields if name not in PORTABLE_SETTINGS]


def describe_sampling(sampling: protocols.Sampling) -> bytes:
    """Returns a digest of all that a token depends on. The engines' defaults may differ, and so may the two legs."""
    settings = msgspec.structs.asdict(cast(msgspec.Struct, sampling))
    settings["extra_args"] = {k: v for k, v in (sampling.extra_args or {}).items() if k != "kv_transfer_params"}
    listed = [
        (name, sorted(value) if isinstance(value, set | frozenset) else value)
        for name, value in settings.items()
        if name not in LEG_SETTINGS
    ]
    return hashlib.sha256(ascii(listed).encode()).digest()


class FirstTokens:
    def __init__(
        self, engine: protocols.EngineCore, config: protocols.VllmConfig, messages: protocols.EngineMessages
    ) -> None:
        self._engine, self._model, self._messages = engine, config.model_config, messages
        # With any of these, every token comes with more than its id, or moves a state that decode would lack.
        self._is_possible = not (
            config.speculative_config
            or config.watermark_config
            or config.model_config.logits_processors
            or config.model_config.return_sampling_mask
            or config.aux_output_config.enable_return_routed_experts
        )

    def sampled_for(self, request: Request) -> SampledToken | None:
        """On prefill: returns an ended request's one token, if decode could start from it."""
        raw, sampling = request.raw, self._describe(request)
        if sampling is None or len(raw.output_token_ids) != 1:
            return None
        stop_reason = raw.stop_reason if isinstance(raw.stop_reason, int) else None
        return SampledToken(raw.output_token_ids[0], sampling, str(raw.status) == STOPPED, stop_reason)

    def fits(self, request: Request, token: SampledToken) -> bool:
        """On decode: whether the token was sampled just as this request's own would be."""
        return token.sampling == self._describe(request) and token.id < self._model.get_vocab_size()

    def send(self, request: Request, token: SampledToken) -> Callable[[], None] | None:
        """On decode: gives the API server the first token of a request that waits for its KV. Any thread may call it.

        Returns what the core's own thread must call when the KV has landed, or None if that token ends the answer.
        """
        raw, messages, finish_reason = request.raw, self._messages, None
        if token.is_stop:
            finish_reason = messages.FinishReason["STOP"]
        elif min(raw.max_tokens, self._model.max_model_len - request.prompt_tokens) <= 1:
            finish_reason = messages.FinishReason["LENGTH"]
        raw.record_event(messages.EngineCoreEventType["SCHEDULED"])  # vLLM's metrics time a first token from this
        output = messages.EngineCoreOutput(
            request.id,
            [token.id],
            finish_reason=finish_reason,
            stop_reason=token.stop_reason,
            events=raw.take_events(),
            trace_headers=raw.trace_headers,
            prefill_stats=raw.take_prefill_stats(),
        )
        outputs = messages.EngineCoreOutputs(outputs=[output], weight_version=self._engine.get_weight_version())
        self._engine.output_queue.put_nowait((raw.client_index, outputs))
        if finish_reason is None:
            return partial(raw.append_output_token_ids, [token.id])
        self._engine.input_queue.put_nowait((messages.EngineCoreRequestType["ABORT"], [request.id]))
        return None

    def _describe(self, request: Request) -> bytes | None:
        sampling = request.raw.sampling_params
        return describe_sampling(sampling) if self._is_possible and sampling and is_portable(sampling) else None
