"""Plain PyTorch versions of the three C++ kernels that vLLM's Mamba-2 layers call on a CPU.

The names and argument orders are vLLM's. A request's state is [head, head size, state size]. With each token it decays
by `exp(dt * a)` and takes in `dt * x` along `b`; the output is the state read along `c`, plus `d * x`.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def install() -> None:
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    for kernel in (causal_conv1d_update_cpu_vec, selective_state_update_cpu, mamba_chunk_scan_fwd_cpu):
        setattr(torch.ops._C, kernel.__name__, kernel)
    # Only a Triton kernel can save a state from the middle of a step.
    if hasattr(MambaBase, "get_cache_checkpoint_alignment"):
        MambaMixer2.get_cache_checkpoint_alignment = lambda self: None
    else:  # vLLM 0.34 asks for that state in its cache's spec
        MambaMixer2.get_kv_cache_spec = MambaBase.get_kv_cache_spec


def causal_conv1d_update_cpu_vec(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, slots: Tensor, *_: Any
) -> Tensor:
    """Convolves one new token for each request with the few before it, which `states` keeps."""
    rows = slots.reshape(-1).long()
    recent = torch.cat((states[rows], x.unsqueeze(-1)), dim=-1)
    states[rows] = recent[:, :, 1:]
    convolved = torch.einsum("rcw,cw->rc", recent, weight)
    if bias is not None:
        convolved += bias
    return silu(convolved) if activation else convolved


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: None,
    dt_bias: Tensor,
    dt_softplus: bool,
    read_slots: Tensor,
    write_slots: Tensor | None,
    null_block: int,
    out: Tensor,
    *_: Any,
) -> None:
    """One new token for each request. `dt`, `a` and `d` repeat one number for each head."""
    dt = (softplus(dt + dt_bias) if dt_softplus else dt + dt_bias)[..., 0]
    updated = states[read_slots.reshape(-1).long()]
    for row, state in enumerate(updated):
        token = slice(row, row + 1)
        out[token] = _scan(state, x[token], dt[token], a[:, 0, 0], b[token], c[token], d[:, 0])
    states[(read_slots if write_slots is None else write_slots).reshape(-1).long()] = updated


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: None,
    starts: Tensor,
    chunk_states: Tensor | None = None,
    chunk_starts: Tensor | None = None,
) -> None:
    """A run of prompt tokens for each request. Since vLLM 0.36 it may ask for the state after each chunk too."""
    edges = starts if chunk_states is None or chunk_starts is None else chunk_starts
    for number, (start, stop) in enumerate(pairwise(edges.tolist())):
        state, tokens = states[int((starts[1:] <= start).sum())], slice(start, stop)
        out[tokens] = _scan(state, x[tokens], dt[tokens], a, b[tokens], c[tokens], d)
        if chunk_states is not None:
            chunk_states[number] = state


def _scan(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    """Moves one request's state over its tokens, and returns their outputs. Heads share `b` and `c` in groups."""
    b, c = (by_group.repeat_interleave(len(state) // by_group.shape[1], dim=1) for by_group in (b, c))
    decays, history = (dt * a).exp()[..., None, None], torch.einsum("th,thp,thn->thpn", dt, x, b)
    for decay, intake in zip(decays, history, strict=True):
        intake.addcmul_(decay, state)
        state.copy_(intake)
    return torch.einsum("thpn,thn->thp", history, c) + d[:, None] * x
