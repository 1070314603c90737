"""A model with no weights and a real-sized KV cache, which takes as long as a GPU would.

A step lasts `pace_base_ms + pace_token_ms * tokens`, and `pace_more` may give the other terms of a `StepCost`.

Like real KV, what a token leaves in the cache depends on every token before it: a running checksum, stamped into the
key and the value of each head of each layer. The next token is a hash of the newest stamp in every block, head and
layer, so KV that is missing, stale, partial or misplaced changes the text. The text does not depend on chunking,
batching or tensor parallelism.

With `pace_draft_ms`, the last layer acts as an EAGLE drafter's does: its KV is ready that long after the step's output.
"""

import random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention

from kvpush_lab_vllm import compiles
from kvpush_lab_vllm.device import DEVICE
from kvpush_lab_vllm.step_cost import StepCost

MODULUS = 2**31 - 1
FIRST_ORDINARY_TOKEN = 1000  # below this lie special tokens and lone bytes


class PacedForCausalLM(torch.nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        if getattr(config, "pace_draft_ms", 0):
            _declare_drafter()
        self.cost = StepCost(config.pace_base_ms / 1e3, config.pace_token_ms / 1e3, **getattr(config, "pace_more", {}))
        self.chance, self.ranks = random.Random(), get_tp_group()
        heads = config.num_key_value_heads // self.ranks.world_size
        head_numbers = self.ranks.rank_in_group * heads + np.arange(heads)
        firsts = np.arange(config.num_hidden_layers)[:, None] * config.num_key_value_heads
        firsts += getattr(config, "pace_seed", 0)  # which stands for other weights
        self.salts = (firsts + head_numbers + 1) * 2_654_435_761 % MODULUS  # [layer, head]
        self.layers = torch.nn.ModuleList(
            Attention(
                config.num_attention_heads // self.ranks.world_size,
                config.head_dim,
                1.0,
                heads,
                cache_config=vllm_config.cache_config,
                prefix=f"model.layers.{number}.attn",
            )
            for number in range(config.num_hidden_layers)
        )

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return input_ids[:, None]

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Any = None,
    ) -> torch.Tensor:
        DEVICE.finish_late_work()
        compiles.compile_if_asked()
        batches = get_forward_context().attn_metadata  # none in vLLM's trial steps
        batch = batches[self.layers[0].layer_name].common if batches else None
        context_tokens = int(batch.seq_lens.sum()) if batch else 0
        attention_pairs = int(positions.sum()) + len(positions)
        DEVICE.book_step(self.cost.seconds(len(input_ids), context_tokens, attention_pairs, self.chance))
        next_tokens = np.zeros((len(input_ids), 1), np.int64)
        if batch:
            # [block, head, slot, 2]: the first word of the key and the last of the value.
            words = [layer.kv_cache.view(torch.int32).numpy() for layer in self.layers]
            stamps = [layer[..., :: layer.shape[-1] - 1] for layer in words]
            self._stamp(stamps, batch, input_ids.numpy().astype(np.int64), positions.numpy().astype(np.int64))
            hashed = self._hash_cache(stamps, batch) % (self.config.vocab_size - FIRST_ORDINARY_TOKEN)
            next_tokens[batch.query_start_loc.numpy()[1:] - 1, 0] = FIRST_ORDINARY_TOKEN + hashed
            if draft_ms := getattr(self.config, "pace_draft_ms", 0):
                _hold_back(stamps[-1], batch, draft_ms / 1e3)
        return torch.from_numpy(next_tokens)

    def _stamp(self, stamps: list[NDArray[Any]], batch: Any, tokens: NDArray[Any], positions: NDArray[Any]) -> None:
        block_size, edges = stamps[0].shape[2], batch.query_start_loc.numpy()
        starts, counts = edges[:-1], np.diff(edges)
        last_block, last_slot = np.divmod(np.maximum(positions[starts] - 1, 0), block_size)
        last_block = batch.block_table_tensor.numpy()[np.arange(len(starts)), last_block]
        block, slot = np.divmod(batch.slot_mapping.numpy(), block_size)
        terms = ((tokens + 1) * 48_271 + positions) % MODULUS * (positions + 7) % MODULUS
        running = np.cumsum(terms)

        def checksums_before() -> NDArray[Any]:
            return (stamps[0][last_block, 0, last_slot, 0] ^ self.salts[0, 0]) * (positions[starts] > 0)

        # A request may go on from a block that another one writes in this very step, so repeat until nothing moves.
        for _ in starts:
            before = checksums_before()
            checksums = (running + (before - running[starts] + terms[starts]).repeat(counts)) % MODULUS
            stamps[0][block, 0, slot, 0] = checksums ^ self.salts[0, 0]
            if np.array_equal(before, checksums_before()):
                break
        # Only the newest stamp of a block is ever hashed, and the others would cost a tenth of a core under load.
        is_newest = slot == block_size - 1
        is_newest[edges[1:] - 1] = True
        block, slot, checksums = block[is_newest], slot[is_newest], checksums[is_newest]
        for layer, salts in zip(stamps, self.salts, strict=True):
            layer[block, :, slot] = (checksums[:, None] ^ salts)[..., None]

    def _hash_cache(self, stamps: list[NDArray[Any]], batch: Any) -> NDArray[np.int64]:
        block_size, lengths = stamps[0].shape[2], batch.seq_lens.numpy()
        filled = lengths[:, None] - np.arange(0, lengths.max(), block_size)
        row, index = np.nonzero(filled > 0)
        block, slot = batch.block_table_tensor.numpy()[row, index], np.minimum(filled[row, index], block_size) - 1
        newest = np.stack([layer[block, :, slot] for layer in stamps])
        by_block = np.einsum("lbhw,lhw->b", newest, self.salts[..., None] % 251 + [1, 2])
        by_row = np.zeros(len(lengths), np.int64)
        np.add.at(by_row, row, by_block % MODULUS * (index + 1))
        if self.ranks.world_size > 1:
            torch.distributed.all_reduce(torch.from_numpy(by_row), group=self.ranks.cpu_group)
        return by_row % MODULUS

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(hidden_states), self.config.vocab_size).scatter_(1, hidden_states, 100.0)

    def load_weights(self, weights: Any) -> set[str]:
        return set()


def _declare_drafter() -> None:
    """Tells the connector of the drafter, which no speculative config shows here. Its core must be in this process."""
    from kvpush_connector.vllm_adapter import layout

    layout.has_drafter = lambda config: True


def _hold_back(layer: NDArray[Any], batch: Any, seconds: float) -> None:
    """Takes this step's stamps out of one layer, and puts them back that long after the step's output is ready."""
    block, slot = np.divmod(batch.slot_mapping.numpy(), layer.shape[2])
    stamps, layer[block, :, slot] = layer[block, :, slot], 0

    def put_back() -> None:
        layer[block, :, slot] = stamps

    DEVICE.book_late_work(seconds, put_back)
