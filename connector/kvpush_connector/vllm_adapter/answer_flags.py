"""The flags of `vllm serve` that decide which requests an engine accepts, and how it writes its answers.

A split request is answered by decode, so users may have given these to that role alone. A prefill engine then must not
take whole requests, or an answer would depend on where it was placed.
"""

import hashlib

ANSWER_FLAGS = """
allowed_local_media_path allowed_media_domains anthropic_disabled_thinking_effort chat_template
chat_template_content_format cohere_format cohere_is_reasoning_model default_chat_template_kwargs
enable_auto_tool_choice enable_force_include_usage enable_mm_embeds enable_per_request_metrics enable_prompt_embeds
enable_prompt_token_ids enable_prompt_tokens_details exclude_tools_when_tool_choice_none fingerprint_mode
fingerprint_value generation_config limit_mm_per_prompt logits_processors logprobs_mode lora_modules max_logprobs
max_model_len middleware override_generation_config reasoning_config reasoning_effort_map reasoning_parser
reasoning_parser_plugin response_role return_tokens_as_token_ids served_model_name structured_outputs_config
tokens_only tool_call_parser tool_parser_plugin tool_server tool_strict_level trust_request_chat_template
trust_request_mm_kwargs
""".split()  # noqa: SIM905


def digest_of_answer_flags(flags: object, stores_responses: bool) -> str:
    """A flag that this vLLM lacks counts as not given."""
    values = [getattr(flags, name, None) for name in ANSWER_FLAGS]
    return hashlib.sha256(repr((values, stores_responses)).encode()).hexdigest()[:16]
