"""Reads an engine's cache layout from vLLM's configuration. It does not import vLLM."""

from kvpush_connector.contract import Layout
from kvpush_connector.vllm_adapter.protocols import ModelConfig, VllmConfig
from kvpush_connector.vllm_adapter.versions import is_at_least

DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
MAMBA_GROUP_FIELDS = ("n_groups", "mamba_n_groups", "mamba_ngroups")  # as different models' configs name it


def draft_model(config: VllmConfig) -> ModelConfig | None:
    """The model that drafts tokens, if there is one with KV of its own, as with EAGLE and MTP."""
    speculation = config.speculative_config
    return speculation.draft_model_config if speculation and speculation.method not in DRAFTS_WITHOUT_KV else None


def has_drafter(config: VllmConfig) -> bool:
    return draft_model(config) is not None


def drafter_outlasts_step(config: VllmConfig) -> bool:
    """Whether a drafter may still be writing KV when the scheduler has its step's output."""
    return has_drafter(config) and not is_at_least("0.36")


def read_layout(config: VllmConfig) -> Layout:
    model, cache, draft = config.model_config, config.cache_config, draft_model(config)
    groups = (getattr(model.hf_text_config, field, None) for field in MAMBA_GROUP_FIELDS)
    dtype = str(model.dtype).removeprefix("torch.")
    method = config.speculative_config.method if config.speculative_config else None
    draft_tokens = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    window = model.get_sliding_window() or model.attention_chunk_size or None
    attention = config.attention_config.backend
    return Layout(
        block_tokens=cache.block_size,
        chunk_tokens=config.scheduler_config.max_num_batched_tokens,
        max_tokens=model.max_model_len,
        dtype=dtype,
        window_tokens=window,
        kv_heads=None if model.use_mla else model.get_total_num_kv_heads(),
        has_state=bool(model.is_hybrid),
        mamba_groups=next(filter(None, groups), None) if model.is_hybrid else None,
        has_gqa_draft=bool(model.use_mla and draft and not draft.use_mla),
        is_nvfp4=cache.cache_dtype.startswith("nvfp4"),
        shared_settings=(
            ("--dtype", dtype),
            ("--kv-cache-dtype", cache.cache_dtype),
            ("--speculative-config", f"{method} with {draft.model}" if draft else "no draft model"),
            ("sliding window", f"{window} tokens" if window else "off"),
            ("--enable-lora", "on" if config.lora_config else "off"),
            # vLLM's own choice of backend is known only to the ranks, so only a named one is compared.
            *([("attention backend", attention.name)] if attention else []),
            # A Mamba state has room for the drafts, whatever makes them.
            ("num_speculative_tokens", str(draft_tokens if model.is_hybrid else "free")),
        ),
    )
