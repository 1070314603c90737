"""Writes tiny random models whose shapes a GPU's kernels accept. Run it with the engine's Python, and give a folder."""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm

from kvpush_lab_vllm.tiny_models import COMMON, write_model

WIDTH = 128
# 64 is the smallest head size that every attention backend has. The weights are small enough that attention spreads
# over many keys, so that each block counts, and that half precision rounds little.
SHAPE = COMMON | {"hidden_size": WIDTH, "head_dim": 64, "num_attention_heads": 2, "initializer_range": 0.12}
SHAPE |= {"max_position_embeddings": 4096}


def linear_config() -> Any:
    """Qwen3-Next. vLLM demands experts; every token goes to both, so that rounding cannot choose another."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    state = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    state |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    experts = {"num_experts": 2, "num_experts_per_tok": 2}
    experts |= {"moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH}
    return hf.Qwen3NextConfig(**SHAPE | layers | state | experts)


def write_eagle(folder: Path, dense: Path) -> None:
    """Writes a target, and in its folder an EAGLE drafter whose drafts are mostly right, but only with its own KV.

    The drafter is a copy of the target, which reads the tokens and ignores the target's hidden states. It is sometimes
    wrong, because EAGLE never sees a prompt's first token. EAGLE's first layer has no norm, so the target is the dense
    model with embeddings that a norm leaves as they are.
    """
    shutil.copytree(dense, folder, ignore=shutil.ignore_patterns("reference.json"))
    weights = load_file(dense / "model.safetensors")
    weights["model.embed_tokens.weight"] = rms_norm(weights["model.embed_tokens.weight"], [WIDTH])
    save_file(weights, folder / "model.safetensors")

    drafter = {name.removeprefix("model."): each for name, each in weights.items() if ".layers." in name}
    del drafter["layers.0.input_layernorm.weight"]
    hf.AutoConfig.from_pretrained(dense).save_pretrained(folder / "drafter")
    save_file(drafter | {"fc.weight": torch.eye(WIDTH, 2 * WIDTH)}, folder / "drafter" / "model.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    models = Path(sys.argv[1])
    write_model(models / "dense", hf.LlamaConfig(**SHAPE))
    write_model(models / "linear", linear_config())
    write_eagle(models / "eagle", models / "dense")
