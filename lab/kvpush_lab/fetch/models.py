"""The real model, in a hub cache, and the paced model, which borrows its tokenizer."""

import json
import shutil
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.fetch.once import build_once

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACED_FOLDER = paths.MODELS / "paced"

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


def fetch_models() -> None:
    build_once(paths.MODELS, f"Download {REAL_MODEL}", json.dumps([REAL_MODEL, PACED_CONFIG]), _build)


def _build() -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    wanted = ["*.json", "*.safetensors", "*.txt"]
    real = Path(snapshot_download(REAL_MODEL, cache_dir=paths.MODELS / "hub", allow_patterns=wanted))
    shutil.copytree(real, PACED_FOLDER, ignore=shutil.ignore_patterns("*.safetensors"))
    config = PACED_FOLDER / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | PACED_CONFIG, indent=2))
