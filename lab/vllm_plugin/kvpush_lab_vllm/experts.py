"""Mixture-of-experts layers in plain PyTorch, in place of vLLM's compiled CPU kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def install() -> None:
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None  # which packs them for that kernel
    CPUUnquantizedExperts.apply = _run_experts


def _run_experts(
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None = None,
    **_: Any,
) -> None:
    """Runs every expert on every token, and weighs the unchosen ones at zero. The lab's models have only a few."""
    # With expert parallelism, the map gives each expert's number on this rank, or -1. So does a padding token's choice.
    chosen = topk_ids.long() if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids.long()])
    shares = (topk_weights[..., None] * (chosen[..., None] == torch.arange(len(w1)))).sum(dim=1)
    gates, inputs = torch.einsum("th,eih->tei", hidden_states, w1).chunk(2, dim=-1)
    output.copy_(torch.einsum("tei,ehi,te->th", silu(gates) * inputs, w2, shares.to(w2.dtype)))
