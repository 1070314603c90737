"""NumPy versions of the C++ kernels that vLLM's CPU model runner calls.

The names and argument orders are vLLM's. Throughout, `slots` maps each row of the batch to its request's row in the
runner's state, and `starts` holds each row's offset in the flat token list, followed by the total.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def install() -> None:
    for name, kernel in globals().items():
        if name.endswith("_cpu") or name == "init_cpu_memory_env":
            setattr(torch.ops._C, name, kernel)


def _token_counts(slots: Tensor, starts: Tensor) -> NDArray[Any]:
    return np.diff(starts.numpy()[: len(slots) + 1])


def _token_slots(slots: Tensor, starts: Tensor) -> NDArray[Any]:
    return slots.numpy().repeat(_token_counts(slots, starts))


def _token_positions(slots: Tensor, starts: Tensor, computed: Tensor) -> NDArray[Any]:
    """Each scheduled token's position within its request."""
    counts = _token_counts(slots, starts)
    first_position = computed.numpy()[slots.numpy()] - starts.numpy()[: len(slots)]
    return np.arange(counts.sum()) + first_position.repeat(counts)


def init_cpu_memory_env(numa_nodes: list[int]) -> None:
    """The lab binds no memory to NUMA nodes."""


def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, block_counts: Any, rows: int) -> None:
    counts = np.asarray(block_counts)[slots.numpy()]
    width = counts.max(initial=0)
    out.numpy()[: len(slots), :width] = table.numpy()[slots.numpy(), :width] * (np.arange(width) < counts[:, None])


def compute_slot_mapping_cpu(
    table: Tensor, out: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, block_size: int, on: bool, pad: int
) -> None:
    mapping = out.numpy()
    mapping[:] = pad
    if on:
        owners = _token_slots(slots, starts)
        block, offset = np.divmod(positions.numpy()[: len(owners)], block_size)
        mapping[: len(owners)] = table.numpy()[owners, block].astype(np.int64) * block_size + offset


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,  # read only by speculative decoding, with a draft model
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    owners, positions = _token_slots(slots, starts), _token_positions(slots, starts, computed)
    in_prompt = np.flatnonzero(positions < prefill_lengths.numpy()[owners])
    input_ids.numpy()[in_prompt] = tokens.numpy()[owners[in_prompt], positions[in_prompt]]


def prepare_pos_seq_lens_cpu(slots: Tensor, starts: Tensor, computed: Tensor, out: Tensor, lengths: Tensor) -> None:
    positions = _token_positions(slots, starts, computed)
    out.numpy()[: len(positions)] = positions
    lengths.numpy()[: len(slots)] = computed.numpy()[slots.numpy()] + _token_counts(slots, starts)
    lengths.numpy()[len(slots) :] = 0


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    drafts: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    sampled_per_step: int,
) -> Tensor:
    if drafts.shape[1] or sampled_per_step != 1 or logit_count != len(slots):
        raise NotImplementedError("the lab has only n-gram speculation")
    last_tokens = starts.numpy()[1 : len(slots) + 1].astype(np.int64) - 1
    decoding = lengths.numpy()[: len(slots)] > prefill_lengths.numpy()[slots.numpy()]
    input_ids.numpy()[last_tokens[decoding]] = last_sampled.numpy()[slots.numpy()[decoding], 0]
    return torch.from_numpy(last_tokens)


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    rows, total = len(slots), totals.numpy()
    live = slots.numpy() >= 0
    grew = live & (sampled_counts.numpy()[:rows] > 0)
    owners, new_tokens = slots.numpy()[grew], sampled.numpy()[:rows, 0][grew]
    last_sampled.numpy()[owners, 0] = new_tokens
    fits = total[owners] < tokens.shape[1]
    tokens.numpy()[owners[fits], total[owners][fits]] = new_tokens[fits]
    total[owners] += 1
    if token_counts is not None:
        token_counts.numpy()[owners, new_tokens] += 1
    ran = 0 if starts is None else _token_counts(slots, starts)
    computed.numpy()[slots.numpy()[live]] += (ran - rejected_counts.numpy()[:rows])[live]


def get_prompt_logprobs_token_ids_cpu(
    token_count: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    following = np.minimum(_token_positions(slots, starts, computed) + 1, tokens.shape[1] - 1)
    return torch.from_numpy(tokens.numpy()[_token_slots(slots, starts), following].astype(np.int64))


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    drafting: bool,
    fp64: bool,
) -> Tensor:
    scores = logits.float().numpy()
    picks = scores.argmax(axis=-1)
    temperature = temperatures.numpy()[slots.numpy()]
    for row in np.flatnonzero(temperature > 0):
        random = np.random.default_rng([int(seeds[slots[row]]) % 2**64, int(positions[row])])
        scaled = scores[row] / temperature[row] if apply_temperature else scores[row]
        picks[row] = (scaled + random.gumbel(size=len(scaled))).argmax()
    return torch.from_numpy(picks)


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_restore: Tensor,
    stop_tokens: Tensor,
    check_restore: bool,
) -> None:
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if allowed_counts[slot]:
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed[slot, : allowed_counts[slot]].long()] = False
            row[banned] = -torch.inf
        row[bias_tokens[slot, : bias_counts[slot]].long()] += biases[slot, : bias_counts[slot]]
        if stop_counts[slot] and position + 1 < min_lengths[slot]:
            stops = stop_tokens[slot, : stop_counts[slot]].long()
            unmasked = row[stops]
            row[stops] = -torch.inf
            if check_restore and may_restore[slot] and row.max() == -torch.inf:  # a grammar allows only stopping
                row[stops] = unmasked
