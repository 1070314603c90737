"""Lets a test make a paced step compile, or only look as if it did.

The file that KVPUSH_LAB_COMPILE names holds a kind and a number of seconds. The next step removes it, and keeps a CPU
busy for that long, in one of three ways.
"""

import ctypes
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import torch


def compile_if_asked() -> None:
    switch = Path(os.environ.get("KVPUSH_LAB_COMPILE", "/nonexistent"))
    try:
        taken = switch.rename(switch.with_suffix(".taken"))  # so only one rank compiles, and the others wait for it
    except FileNotFoundError:
        return
    kind, seconds = taken.read_text().split()
    if kind == "nvcc":
        _run_as_nvcc(switch.with_name("nvcc"), float(seconds))
    elif kind == "torch.compile":
        _compile_with_torch(float(seconds))
    else:
        _spin(float(seconds))  # as a rank does that waits for a stuck GPU


def _spin(seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


def _run_as_nvcc(program: Path, seconds: float) -> None:
    """As DeepGEMM does, this holds Python's lock until the compiler's process has ended."""
    program.unlink(missing_ok=True)
    program.symlink_to(Path(sys.executable).resolve())
    busy = f"import time\nuntil = time.monotonic() + {seconds}\nwhile time.monotonic() < until: pass"
    ctypes.PyDLL(None).system(shlex.join([str(program), "-c", busy]).encode())


def _compile_with_torch(seconds: float) -> None:
    def slow_backend(graph: Any, inputs: Any) -> Any:
        _spin(seconds)
        return graph

    torch.compiler.reset()
    torch.compile(lambda values: values + 1, backend=slow_backend)(torch.zeros(1))
