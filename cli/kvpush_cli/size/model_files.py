"""Reads a model's config.json and the size of its weights, from a folder or from the hub. It loads no weights."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.sizing.model_shape import ModelShape, read_shape
from kvpush_common.text import plain_text

CONFIG, INDEX = "config.json", "model.safetensors.index.json"


def is_local(model: str) -> bool:
    return "://" not in model and Path(model).exists()


def read_model(model: str, revision: str | None, quantizes_to_fp8: bool) -> ModelShape:
    """Takes a folder, its config.json, or a hub name with or without hf://."""
    if "://" in model.removeprefix("hf://"):
        raise CapacityError(
            f"{model} cannot be read from here. Give --model with its hub name, or a copy of its {CONFIG}"
        )
    try:
        config, index = _in_folder(Path(model)) if is_local(model) else _on_hub(model.removeprefix("hf://"), revision)
        size = _read_object(index).get("metadata", {}).get("total_size") if index else None
        return read_shape(_read_object(config), size and float(size), quantizes_to_fp8)
    except CapacityError:
        raise
    except Exception as error:  # the hub's errors have no common base
        advice = "For a gated model, set HF_TOKEN. --model also takes a folder"
        raise CapacityError(f"cannot read the {CONFIG} of {model}: {plain_text(str(error))} {advice}") from error


def _in_folder(path: Path) -> tuple[Path, Path | None]:
    config = path / CONFIG if path.is_dir() else path
    return config, index if (index := config.with_name(INDEX)).exists() else None


def _on_hub(name: str, revision: str | None) -> tuple[Path, Path | None]:
    config = Path(hf_hub_download(name, CONFIG, revision=revision))
    try:
        return config, Path(hf_hub_download(name, INDEX, revision=revision))
    except EntryNotFoundError:  # a small model has one file, and no index
        return config, None


def _read_object(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
