"""The sizes of a model that decide its speed and its memory, from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec

from kvpush_capacity.errors import CapacityError

Size = Annotated[int, msgspec.Meta(ge=1, le=10**8)]
FOUR_BIT_BYTES = 0.53  # with their scales


class _Config(msgspec.Struct):
    num_hidden_layers: Size
    hidden_size: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    vocab_size: Size = 128_000
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size | None = None
    layer_types: list[str] | None = None
    # Families name their experts differently.
    num_experts: int | None = None
    num_local_experts: int | None = None
    n_routed_experts: int | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    n_shared_experts: int | None = None
    first_k_dense_replace: int = 0
    # Of MLA.
    kv_lora_rank: Size | None = None
    q_lora_rank: Size | None = None
    qk_rope_head_dim: Size = 64


class Weights(NamedTuple):
    parameters: float
    bytes: float


@dataclass(frozen=True)
class ModelShape:
    layers: int
    attention_layers: int  # that keep every token. Those with a sliding window or a state cost next to nothing
    hidden_size: int
    heads: int
    head_size: int
    kv_heads: int | None  # none with MLA, where every rank holds the same KV
    latent_size: int  # of that KV
    context_tokens: int
    dense: Weights  # that every token uses
    experts: Weights
    routed_share: float  # of the experts, that one token uses
    is_fp8: bool

    @property
    def weight_bytes(self) -> float:
        return self.dense.bytes + self.experts.bytes

    def kv_values(self, tensor: int) -> int:
        """Of one token, on one rank."""
        values = 2 * self.head_size * max(1, self.kv_heads // tensor) if self.kv_heads else self.latent_size
        return self.attention_layers * values


def read_shape(config: Mapping[str, Any], checkpoint_bytes: float | None, quantizes_to_fp8: bool) -> ModelShape:
    """Without the checkpoint's size, that is worked out too. `quantizes_to_fp8` is vLLM's, as it loads the weights."""
    try:
        it = msgspec.convert({**config, **(config.get("text_config") or {})}, _Config)
        quantization = dict(config.get("quantization_config") or {})
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise CapacityError(f"the model's config.json does not give its sizes: {error}") from error
    head_size, kv_heads = it.head_dim or it.hidden_size // it.num_attention_heads, it.num_key_value_heads
    experts = it.num_experts or it.num_local_experts or it.n_routed_experts or 0
    dense, routed = _count_parameters(it, head_size, experts)
    each = _bytes_of_a_parameter(quantization)
    embeddings = 2 * it.vocab_size * it.hidden_size  # which are never quantized
    dense_bytes = 2 * embeddings + dense * (2 if experts and each < 1 else each)
    scale = checkpoint_bytes / (dense_bytes + routed * each) if checkpoint_bytes else 1
    scale /= 2 if quantizes_to_fp8 and each == 2 else 1
    return ModelShape(
        it.num_hidden_layers,
        max(1, it.layer_types.count("full_attention")) if it.layer_types else it.num_hidden_layers,
        it.hidden_size,
        it.num_attention_heads,
        128 if it.kv_lora_rank else head_size,
        None if it.kv_lora_rank else kv_heads or it.num_attention_heads,
        (it.kv_lora_rank or 0) + it.qk_rope_head_dim,
        it.max_position_embeddings,
        Weights(dense, scale * dense_bytes),
        Weights(routed, scale * routed * each),
        (it.num_experts_per_tok or 8) / experts if experts else 1,
        each == 1 or quantizes_to_fp8,
    )


def _count_parameters(it: _Config, head_size: int, experts: int) -> tuple[int, int]:
    """Returns those outside the routed experts, less the embeddings, and those inside them."""
    hidden, heads, inner = it.hidden_size, it.num_attention_heads, it.intermediate_size or 4 * it.hidden_size
    attention = 2 * hidden * head_size * (heads + (it.num_key_value_heads or heads))
    if it.kv_lora_rank:
        query = it.q_lora_rank or hidden
        attention = query * (hidden + 192 * heads) + it.kv_lora_rank * (hidden + 256 * heads) + 128 * heads * hidden
    expert_layers = it.num_hidden_layers - it.first_k_dense_replace if experts else 0
    one_expert = expert_layers * 3 * hidden * (it.moe_intermediate_size or inner)
    dense = it.num_hidden_layers * attention + (it.num_hidden_layers - expert_layers) * 3 * hidden * inner
    return dense + (it.n_shared_experts or 0) * one_expert, experts * one_expert


def _bytes_of_a_parameter(quantization: Mapping[str, Any]) -> float:
    """Each method describes itself in a way of its own."""
    described = str(quantization).lower()
    if "fp4" in described or "bits': 4" in described or "4bit': true" in described:
        return FOUR_BIT_BYTES
    return 1 if quantization else 2
