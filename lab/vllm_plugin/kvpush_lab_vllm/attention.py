"""Paged causal attention in plain PyTorch. A layer's cache is [block, KV head, slot, key then value]."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

# A GPU's results vary a little with the batch and the kernel. This adds that much relative noise to each output.
NOISE = float(os.environ.get("KVPUSH_LAB_NOISE", "0"))


@dataclass(frozen=True)
class Sequence:
    new_tokens: slice  # where its tokens sit in the step's flat batch
    length: int
    blocks: torch.Tensor
    distances: torch.Tensor  # from each new token back to each token

    def mask(self, window: int | None = None) -> torch.Tensor:
        """Which tokens each new token may attend to."""
        return (self.distances >= 0) & (self.distances < (window or self.length))


@dataclass
class Batch:
    """One step's attention metadata, shared by all layers."""

    common: Any
    block_size: int

    @cached_property
    def sequences(self) -> list[Sequence]:
        edges = self.common.query_start_loc.tolist()
        sequences = []
        for row, length in enumerate(self.common.seq_lens[: self.common.num_reqs].tolist()):
            start, stop = edges[row], edges[row + 1]
            blocks = self.common.block_table_tensor[row, : -(-length // self.block_size)].long()
            positions = torch.arange(length)
            distances = positions[length - (stop - start) :, None] - positions
            sequences.append(Sequence(slice(start, stop), length, blocks, distances))
        return sequences


class BatchBuilder(AttentionMetadataBuilder):
    batch_class = Batch

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # abstract in the base class

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Batch:
        return self.batch_class(common_attn_metadata, self.kv_cache_spec.block_size)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **unsupported: Any,
    ) -> None:
        if alibi_slopes or logits_soft_cap or unsupported or attn_type != "decoder":
            raise NotImplementedError("the lab has only causal attention, full or in a sliding window")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.window = scale, kv_cache_dtype, sliding_window

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        tokens = torch.nonzero(slot_mapping >= 0).flatten()  # padding has a negative slot
        slots, block_size = slot_mapping[tokens], kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key[tokens], value[tokens]), dim=-1)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        for sequence in attn_metadata.sequences:
            by_head = kv_cache[sequence.blocks].transpose(0, 1).flatten(1, 2)[None, :, : sequence.length]
            mask = sequence.mask(self.window)
            first = int(mask[0].byte().argmax())  # blocks before the window were given back, and may hold anything
            keys, values = by_head[:, :, first:].split(self.head_size, dim=-1)
            queries = query[sequence.new_tokens].transpose(0, 1)[None]
            attended = scaled_dot_product_attention(
                queries, keys, values, mask[:, first:], scale=self.scale, enable_gqa=True
            )
            output[sequence.new_tokens] = attended[0].transpose(0, 1)
        return output.mul_(1 + NOISE * torch.randn_like(output)) if NOISE else output


class TorchAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM accepts only the names in its AttentionBackendEnum

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC, KVCacheLayout.BLHNC, KVCacheLayout.BHLNC

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder
