"""The engine environment: official vLLM and NIXL, and the lab's CPU plugin. kvpush itself is not installed in it."""

import os
import platform
import sys

from uv import find_uv_bin

from kvpush_lab import paths
from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import Word, run

VLLM_VERSION = "0.35.0"
TORCH = "torch==2.13.0"
DROPPED_SINCE = ("lm-format-enforcer==0.11.3", "interegular==0.3.3")  # which 0.34 needs for structured output
PYTHON = paths.ENGINE_ENV / "bin" / "python3"


def fetch_engine() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UnsupportedMachine("the lab runs vLLM only on x86-64 Linux")
    requirements = paths.CHECKOUT / "requirements" / "engine.txt"

    def build() -> None:
        run(sys.executable, "-m", "venv", paths.ENGINE_ENV)
        # pip, unlike uv, follows the machine's own settings, which may offer the much smaller CPU build.
        run(PYTHON, "-m", "pip", "install", "--no-compile", TORCH)
        _install("-r", requirements, "-e", paths.CHECKOUT / "lab" / "vllm_plugin")

    build_once(paths.ENGINE_ENV, f"Install vLLM {VLLM_VERSION} and NIXL", TORCH + requirements.read_text(), build)


def vllm_overlay() -> dict[str, str]:
    """The environment that makes an engine run the vLLM that KVPUSH_LAB_VLLM names, in place of the pinned one."""
    version = os.environ.get("KVPUSH_LAB_VLLM", VLLM_VERSION)
    if version == VLLM_VERSION:
        return {}
    folder = paths.LAB / f"vllm-{version}"
    wanted = [f"vllm=={version}", *DROPPED_SINCE]
    build_once(folder, f"Install vLLM {version}", " ".join(wanted), lambda: _install("--target", folder, *wanted))
    return {"PYTHONPATH": str(folder)}


def _install(*what: Word) -> None:
    run(find_uv_bin(), "pip", "install", "--python", PYTHON, "--no-deps", *what)
