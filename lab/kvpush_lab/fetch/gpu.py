"""What the GPU runner's tests need: Triton for a machine with no GPU, vLLM's CUDA build for one with, and models."""

import sys
from pathlib import Path

from uv import find_uv_bin

from kvpush_lab import paths
from kvpush_lab.fetch import engine
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import run

TRITON = "triton==3.8.0"
PLUGIN = paths.CHECKOUT / "lab" / "vllm_plugin"
CUDA_ENV = paths.LAB / "cuda-engine"
MODELS = paths.LAB / "gpu-models"


def fetch_triton() -> Path:
    """Returns a folder for PYTHONPATH. It is not in the engine's environment, where vLLM would use it unasked."""
    engine.fetch_engine()
    folder = paths.LAB / "triton"

    def build() -> None:
        run(find_uv_bin(), "pip", "install", "--python", engine.PYTHON, "--no-deps", "--target", folder, TRITON)

    build_once(folder, "Install Triton", f"{TRITON} for {sys.version}", build)
    return folder


def fetch_cuda_engine() -> Path:
    """Returns a Python that has the lab's vLLM and NIXL, all that they need on a GPU, and no plugin.

    The lab's lock leaves the GPU's packages out, so it may not suit them. Only its pin of what writes the models holds.
    """
    python = CUDA_ENV / "bin" / "python3"
    locked = (paths.CHECKOUT / "requirements" / "engine.txt").read_text().splitlines()
    wanted = [line for line in locked if line.startswith(("vllm==", "nixl", "transformers=="))]

    def build() -> None:
        run(sys.executable, "-m", "venv", CUDA_ENV)
        run(find_uv_bin(), "pip", "install", "--python", python, *wanted)

    build_once(CUDA_ENV, f"Install vLLM {engine.VLLM_VERSION} for CUDA, and NIXL", str(wanted), build)
    return python


def fetch_gpu_models(python: Path) -> None:
    scripts = [PLUGIN / "kvpush_lab_vllm" / name for name in ("gpu/models.py", "tiny_models.py")]

    def build() -> None:
        run(python, "-P", scripts[0], MODELS, env={"PYTHONPATH": str(PLUGIN), "HF_HUB_OFFLINE": "1", "USER": "root"})

    build_once(MODELS, "Make the GPU runner's models", "".join(script.read_text() for script in scripts), build)
