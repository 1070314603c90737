"""The real model, in a hub cache; the paced models, which borrow its tokenizer; and the tiny random ones."""

import json
import shutil
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.fetch.engine import PYTHON
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import run

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# 128 KiB of KV a token, as Llama 3.1 8B has.
PACED_CONFIG = {
    "architectures": ["PacedForCausalLM"],
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 4096,
    "pace_base_ms": 30,
    "pace_token_ms": 0.15,
}
# 2 KiB of KV a token, so that long prompts and many engines fit in memory.
SMALL_KV = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# One of eight ranks of Llama 3.1 70B: 40 KiB of KV a token, in many layers, and a short step.
DEEP = {"num_hidden_layers": 80, "num_attention_heads": 8, "num_key_value_heads": 1, "hidden_size": 1024}
PACED_CONFIGS = {
    "paced": PACED_CONFIG,
    "paced-long": PACED_CONFIG | SMALL_KV | {"max_position_embeddings": 65_536},
    "paced-deep": PACED_CONFIG | DEEP | {"pace_base_ms": 10, "pace_token_ms": 0.05},
}


def fetch_models() -> None:
    build_once(paths.MODELS, f"Download {REAL_MODEL}", json.dumps([REAL_MODEL, PACED_CONFIGS]), _build)


def fetch_tiny_models() -> None:
    """Makes the tiny models. Fetch the engine and call `fetch_models` first: they go in the folder that pods mount."""
    script = paths.CHECKOUT / "lab" / "vllm_plugin" / "kvpush_lab_vllm" / "tiny_models.py"

    def build() -> None:
        run(PYTHON, "-P", script, paths.TINY_MODELS, env={"HF_HUB_OFFLINE": "1", "USER": "root"})

    build_once(paths.TINY_MODELS, "Make the tiny models", script.read_text(), build)


def _build() -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    wanted = ["*.json", "*.safetensors", "*.txt"]
    real = Path(snapshot_download(REAL_MODEL, cache_dir=paths.MODELS / "hub", allow_patterns=wanted))
    for name, changes in PACED_CONFIGS.items():
        shutil.copytree(real, paths.MODELS / name, ignore=shutil.ignore_patterns("*.safetensors"))
        config = paths.MODELS / name / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes, indent=2))
