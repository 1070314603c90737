"""Whether this machine can run vLLM's CUDA build. It is asked first, because that build takes minutes to install."""

import os
import platform
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from kvpush_lab.errors import LabError, UnsupportedMachine
from kvpush_lab.processes import run

OLDEST_DRIVER = 580  # for CUDA 13, which vLLM's wheel is built with
NO_GPU = "these tests need an NVIDIA GPU, and {}. `--device=interpreter` runs the same cases with no GPU"


class Device(StrEnum):
    INTERPRETER = "interpreter"
    CUDA = "cuda"


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: str
    memory: str


def find_gpu() -> Gpu:
    """Returns the first GPU that CUDA_VISIBLE_DEVICES names, or else the machine's first."""
    if not shutil.which("nvidia-smi"):
        raise UnsupportedMachine(NO_GPU.format("this machine has no nvidia-smi"))
    if not (first := os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]):
        raise UnsupportedMachine(NO_GPU.format("CUDA_VISIBLE_DEVICES is empty"))
    query = "--query-gpu=name,driver_version,compute_cap,memory.total"
    try:
        found = run("nvidia-smi", f"--id={first}", query, "--format=csv,noheader").strip()
    except LabError as error:
        raise UnsupportedMachine(NO_GPU.format(f"nvidia-smi finds none ({error})")) from error
    gpu = Gpu(*found.rsplit(", ", 3))
    if int(gpu.driver.partition(".")[0]) < OLDEST_DRIVER:
        raise UnsupportedMachine(f"vLLM needs NVIDIA's driver {OLDEST_DRIVER} or newer, and this one is {gpu.driver}")
    return gpu


def check_tools() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UnsupportedMachine("the lab runs vLLM only on x86-64 Linux")
    has_compiler = any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UnsupportedMachine("Triton needs a C compiler and Python's headers, such as Debian's gcc and python3-dev")
