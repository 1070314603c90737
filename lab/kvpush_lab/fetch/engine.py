"""The engine environment: official vLLM and NIXL, and the lab's CPU plugin. kvpush itself is not installed in it."""

import os
import platform
import sys
import zipfile
from pathlib import Path

from packaging.version import InvalidVersion, Version
from uv import find_uv_bin

from kvpush_connector.compatibility import QUALIFIED_VERSIONS
from kvpush_lab import paths
from kvpush_lab.errors import LabError, UnsupportedMachine
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import Word, run

VLLM_VERSION = "0.36.0"
VLLM_VARIABLE = "KVPUSH_LAB_VLLM"
TORCH = "torch==2.13.0"
# What older versions need, and the pinned one does not.
DROPPED_SINCE = ("lm-format-enforcer==0.11.3", "interegular==0.3.3", "orjson==3.13.0")
PYTHON = paths.ENGINE_ENV / "bin" / "python3"


def fetch_engine() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UnsupportedMachine("the lab runs vLLM only on x86-64 Linux")
    requirements = paths.CHECKOUT / "requirements" / "engine.txt"

    def build() -> None:
        run(sys.executable, "-m", "venv", paths.ENGINE_ENV)
        # pip, unlike uv, follows the machine's own settings, which may offer the much smaller CPU build.
        run(PYTHON, "-m", "pip", "install", "--no-compile", TORCH)
        _install("--no-deps", "-r", requirements, "-e", paths.CHECKOUT / "lab" / "vllm_plugin")

    build_once(paths.ENGINE_ENV, f"Install vLLM {VLLM_VERSION} and NIXL", TORCH + requirements.read_text(), build)


def chosen_vllm() -> str:
    """Returns the version, or the wheel's path, that engines run as processes."""
    return version_or_wheel(os.environ.get(VLLM_VARIABLE, VLLM_VERSION))


def version_or_wheel(given: str) -> str:
    """Returns a version as it is usually written, or a wheel's whole path. Either becomes the name of a folder."""
    if given.endswith(".whl"):
        if not zipfile.is_zipfile(given):
            raise LabError(f"there is no wheel at {given}")
        return str(Path(given).resolve())
    try:
        return str(Version(given))
    except InvalidVersion:
        raise LabError(f"{given!r} is neither a version of vLLM, such as {VLLM_VERSION}, nor a wheel's path") from None


def overlay_folder(vllm: str) -> Path:
    return paths.LAB / f"vllm-{Path(vllm).name}"


def vllm_overlay(vllm: str | None = None) -> dict[str, str]:
    """The environment that makes an engine run another vLLM than the pinned one. The default is `chosen_vllm`."""
    vllm = vllm or chosen_vllm()
    if vllm == VLLM_VERSION:
        return {}
    folder, wheel = overlay_folder(vllm), Path(vllm)
    if vllm in QUALIFIED_VERSIONS:
        wanted = ["--no-deps", f"vllm=={vllm}", *DROPPED_SINCE]
    else:  # its needs are unknown, so it gets dependencies of its own
        excludes = f"--excludes={paths.CHECKOUT / 'requirements' / 'engine-excludes.txt'}"
        wanted = [excludes, vllm if wheel.is_file() else f"vllm=={vllm}"]
    recipe = " ".join(wanted) + (str(wheel.stat().st_mtime) if wheel.is_file() else "")
    build_once(folder, f"Install vLLM {wheel.name}", recipe, lambda: _install("--target", folder, *wanted))
    return {"PYTHONPATH": str(folder)}


def _install(*what: Word) -> None:
    run(find_uv_bin(), "pip", "install", "--python", PYTHON, *what)
