"""Asks each rank about its cache, once it has loaded the model. Only the ranks know their layers and kernels."""

from collections.abc import Collection
from typing import cast

from kvpush_connector.vllm_adapter import protocols
from kvpush_connector.vllm_adapter.checks import importing_vllm
from kvpush_connector.vllm_adapter.kv_layout import BY_BLOCK, BY_BLOCK_AND_HEAD, Page, RankCache, is_sparse
from kvpush_connector.vllm_adapter.versions import is_at_least

with importing_vllm():
    from vllm.config import set_current_vllm_config
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm.v1.worker.utils import select_common_block_size

# vLLM takes a kernel that names no layouts to accept them all, but some assume that a layer's blocks are side by side,
# and then give wrong tokens. These are known to follow the cache's strides.
STRIDED_KERNELS = (
    *("FLASH_ATTN", "TRITON_ATTN"),
    *("FLASH_ATTN_MLA", "FLASHMLA", "TRITON_MLA", "CUTLASS_MLA", "FLASHINFER_MLA"),
)


def survey_ranks(engine: protocols.EngineCore) -> list[RankCache]:
    return engine.model_executor.collective_rpc(describe_cache)


def describe_cache(worker: protocols.Worker) -> RankCache:
    config = worker.vllm_config
    with set_current_vllm_config(config):
        if is_at_least("0.35"):
            layers = [
                each.spec for each in cast(protocols.WorkerSince035, worker).get_kv_cache_layer_configs().values()
            ]
        else:
            layers = list(cast(protocols.WorkerBefore035, worker).get_kv_cache_spec().values())
        if not is_plain(layers):
            return RankCache((), (), is_sparse=any(map(is_sparse, layers)))
        kernels, block_tokens = get_current_attn_backends(config), config.cache_config.block_size
        is_known = all(each.supported_kv_cache_layouts() or each.get_name() in STRIDED_KERNELS for each in kernels)
        accepted = worker.get_supported_kv_cache_layouts() if is_known else []
        return RankCache(
            [name for name in block_outermost_layouts(config) if name in accepted],
            {Page(layer.num_heads, layer.block_size, layer.page_size_bytes) for layer in layers},
            splits_blocks=select_common_block_size(block_tokens, kernels) != block_tokens,
        )


def block_outermost_layouts(config: protocols.VllmConfig) -> tuple[str, ...]:
    """Before 0.36, vLLM's descriptors cannot find a layer whose heads lie apart. Nor can a cache that grows."""
    can_part_heads = is_at_least("0.36") and not config.cache_config.enable_extensible_kv_cache
    return (BY_BLOCK, BY_BLOCK_AND_HEAD) if can_part_heads else (BY_BLOCK,)


def is_plain(layers: Collection[protocols.LayerSpec]) -> bool:
    """Whether every layer holds each token's keys and values, or MLA's latent, and nothing else."""
    return all(isinstance(e, AttentionSpec) and not is_sparse(e) and not e.page_size_padded for e in layers)
