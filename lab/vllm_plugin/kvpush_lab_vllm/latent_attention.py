"""Multi-head latent attention (MLA) in plain PyTorch. A layer's cache is [block, slot, latent then rotary key]."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

from kvpush_lab_vllm.attention import Batch, BatchBuilder, TorchAttentionBackend


class LatentBatch(Batch):
    """Tells vLLM's MLA layer that every token is a decode token, so that it sends them all to `forward_mqa`."""

    num_prefills, prefill, decode = 0, None, True

    @property
    def num_decodes(self) -> int:
        return self.common.num_reqs

    @property
    def num_actual_tokens(self) -> int:
        return self.common.num_actual_tokens

    num_decode_tokens = num_actual_tokens


class LatentBatchBuilder(BatchBuilder):
    batch_class = LatentBatch


class LatentAttention(CPUMLAImpl):
    def do_kv_cache_update(
        self, latent: Any, rotary: Any, kv_cache: torch.Tensor, slot_mapping: torch.Tensor, *more: Any, **named: Any
    ) -> None:
        """vLLM's own for the CPU assumes that a layer's blocks are side by side."""
        if kv_cache.numel():
            tokens = torch.nonzero(slot_mapping.flatten() >= 0).flatten()  # padding has a negative slot
            slots, block_size = slot_mapping.flatten()[tokens], kv_cache.shape[-2]
            values = torch.cat((latent[tokens], rotary[tokens].squeeze(1)), dim=-1)
            kv_cache.view(-1, *kv_cache.shape[-2:])[slots // block_size, slots % block_size] = values

    def forward_mqa(self, q: Any, kv_cache: torch.Tensor, attn_metadata: Batch, layer: Any) -> Any:
        """Every head attends to the same latent vectors, which are both the keys and the values."""
        by_head = (torch.cat(q, dim=-1) if isinstance(q, tuple) else q).transpose(0, 1)
        attended = []
        for sequence in attn_metadata.sequences:
            keys = kv_cache[sequence.blocks].flatten(0, -2)[None, : sequence.length]
            queries, values = by_head[:, sequence.new_tokens], keys[..., : self.kv_lora_rank]
            attended.append(
                scaled_dot_product_attention(queries, keys, values, sequence.mask(), scale=self.scale, enable_gqa=True)
            )
        return torch.cat(attended, dim=1).transpose(0, 1).contiguous(), None


class LatentAttentionBackend(TorchAttentionBackend):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> Any:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return LatentBatchBuilder
