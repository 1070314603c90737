"""The models whose KV is pushed, and a cache for each that is laid out as a real one, in memory that is never used."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlPushConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig, MLAAttentionSpec
from vllm.v1.worker.utils import allocate_kv_cache

from kvpush_connector.contract import Connector, Role, kv_transfer_config
from kvpush_connector.vllm_adapter.kv_layout import choose_layout
from kvpush_connector.vllm_adapter.survey import describe_cache

CACHE_TOKENS = 2**19
MAP_NORESERVE = 0x4000
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int | None  # none with MLA
    prefill_ranks: int = 8
    decode_ranks: int = 8
    head_size: int = 128
    is_fp8: bool = False
    block_tokens: int | None = None  # vLLM's default


SHAPES = {
    "Llama-70B TP8": Shape(80, 8),
    "Llama-70B TP8 fp8": Shape(80, 8, is_fp8=True),
    "Qwen3-32B 2→4": Shape(64, 8, prefill_ranks=2, decode_ranks=4),
    "gpt-oss-120b TP8, full layers": Shape(18, 8, head_size=64),
    "Qwen3-235B TP8 fp8": Shape(94, 4, is_fp8=True),
    "DeepSeek-V3 TP8": Shape(61, None),
    "Llama-70B TP8, block 128": Shape(80, 8, block_tokens=128),
    "DeepSeek-V3 8→1": Shape(61, None, decode_ranks=1),
}


class Cache:
    """One engine's configuration and the plan of its ranks' caches, with the layout that its connector asks for."""

    def __init__(self, shape: Shape, role: Role, connector: Connector, folder: Path) -> None:
        self.ranks = shape.prefill_ranks if role is Role.PREFILL else shape.decode_ranks
        self.config = config = _config(shape, self.ranks, kv_transfer_config(connector, role, "LIBFABRIC"), folder)
        self.engine_id, self.block_tokens = config.kv_transfer_config.engine_id, config.cache_config.block_size
        layer = KVCacheLayerConfig(
            ManagerConfig(FullAttentionManager, FullAttentionManager.Params()),
            _spec(shape, self.ranks, self.block_tokens),
        )
        layers = {f"model.layers.{number}.self_attn.attn": layer for number in range(shape.layers)}
        self.block_bytes = shape.layers * layer.spec.page_size_bytes
        # FlashAttention, an H200's kernel, names no layouts, and so vLLM takes it to accept all.
        layouts = [each.name for each in get_supported_kv_cache_layouts([])]
        if connector is Connector.KV_PUSH:
            worker: Any = SimpleNamespace(
                vllm_config=config,
                get_kv_cache_layer_configs=lambda: layers,
                get_supported_kv_cache_layouts=lambda: layouts,
            )
            self.layout = choose_layout([describe_cache(worker)], "fp8" if shape.is_fp8 else "auto")
        else:
            self.layout = NixlPushConnector.get_required_kvcache_layout(config) or layouts[0]
        config.cache_config.kv_cache_layout = self.layout
        room = self.block_bytes * (CACHE_TOKENS // self.block_tokens)
        _, (self.plan,) = plan_kv_cache(config, [layers], [room], get_global_kv_cache_groups(config, [layers]))

    def allocate(self) -> dict[str, torch.Tensor]:
        def reserve(size: int) -> torch.Tensor:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
            return torch.frombuffer(mmap.mmap(-1, size, flags), dtype=torch.int8)

        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        return allocate_kv_cache(self.plan, torch.device("cpu"), layout, allocate=reserve)


def _spec(shape: Shape, ranks: int, block_tokens: int) -> Any:
    common = {"block_size": block_tokens, "dtype": torch.uint8 if shape.is_fp8 else torch.bfloat16}
    if shape.kv_heads is None:
        return MLAAttentionSpec(num_kv_heads=1, head_size=sum(LATENT.values()), **common)
    return AttentionSpec(num_kv_heads=max(1, shape.kv_heads // ranks), head_size=shape.head_size, **common)


def _config(shape: Shape, ranks: int, transfer: dict[str, object], folder: Path) -> Any:
    model: dict[str, object] = {"num_hidden_layers": shape.layers, "num_attention_heads": 64, "hidden_size": 8192}
    if shape.kv_heads is None:
        model |= {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], **LATENT}
    else:
        model |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        model |= {"num_key_value_heads": shape.kv_heads, "head_dim": shape.head_size}
    (folder / "config.json").write_text(json.dumps(model))
    return EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp",
        block_size=shape.block_tokens,
        kv_transfer_config=KVTransferConfig(**transfer),
    ).create_engine_config()
