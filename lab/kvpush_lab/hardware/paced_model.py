"""A real vLLM that keeps to a hardware profile: its steps, its cache's size in tokens, and its link's time."""

import json
from dataclasses import asdict, dataclass

from kvpush_capacity.hardware import BLOCK_TOKENS, Hardware
from kvpush_lab.engines import Model

# One layer and one head make 256 bytes a token, so a cache of a million tokens fits in memory several times over.
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
KV_BYTES_PER_TOKEN = 256


@dataclass(frozen=True)
class ProfiledModel:
    hardware: Hardware
    is_tiny = False
    source = Model.PACED_LONG.source
    served_name = Model.PACED_LONG.served_name

    @property
    def flags(self) -> list[str]:
        hardware, terms = self.hardware, asdict(self.hardware.step)
        overrides = SHAPE | {
            "max_position_embeddings": hardware.most_tokens,
            "pace_base_ms": 1e3 * terms.pop("fixed"),
            "pace_token_ms": 1e3 * terms.pop("per_token"),
            "pace_more": terms,
            "pace_push_block_ms": 1e3 * BLOCK_TOKENS * hardware.push_seconds_per_token,
        }
        return [
            *Model.PACED_LONG.flags,
            f"--hf-overrides={json.dumps(overrides)}",
            f"--block-size={BLOCK_TOKENS}",
            f"--max-model-len={hardware.most_tokens}",
            f"--max-num-batched-tokens={hardware.chunk_tokens}",
            f"--max-num-seqs={hardware.max_requests}",
            f"--kv-cache-memory-bytes={KV_BYTES_PER_TOKEN * hardware.cache_tokens}",
        ]
