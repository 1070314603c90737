"""Tells a step that is compiling a kernel from one that hangs. Both take long, and both keep a CPU busy.

A compile shows in one of two ways. A rank has a thread inside a compiler that is written in Python, as with Triton and
torch.compile. Or a compiler's process runs in the container, as with DeepGEMM. That call holds Python's lock, so the
rank cannot say so itself, and its API server or supervisor looks instead.

Whoever sees a compile notes the time in a file that all of the container's processes share. The supervisor also notes
the compiles of the engine's other pods there, since every rank waits for the one that compiles.
"""

import contextlib
import math
import os
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from enum import IntEnum

FILE_VARIABLE = "KVPUSH_COMPILING_FILE"
LOOK_SECONDS = 1
FRESH_SECONDS = 3  # a compile that was seen that recently is taken to go on
LONGEST_COMPILE_SECONDS = 300  # in one step. vLLM gives up on a step after as long

# Code that is only on the stack while something compiles, and not while what it has compiled runs.
COMPILER_MODULES = (
    *("triton.compiler.compiler", "triton.runtime.build", "triton.runtime.autotuner"),
    *("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch.utils.cpp_extension"),
    *("flashinfer.jit.cpp_ext", "cutlass.base_dsl.compiler", "tilelang.engine.lower"),
)
AUTOTUNER_LAUNCH = ("triton.runtime.autotuner", "run")  # which every call of a tuned kernel goes through
COMPILER_PROGRAMS = {"nvcc", "cicc", "ptxas", "cudafe++", "nvlink", "tileiras", "cc1", "cc1plus", "clang", "ld"}

_TIME = struct.Struct("d")


class Place(IntEnum):
    """Where a compile was seen. The value is the offset of its time in the file."""

    THIS_POD = 0
    ANOTHER_POD = _TIME.size


def make_shared_file() -> None:
    """Call it in the launcher. The file is in memory, and lasts as long as that process."""
    file = os.memfd_create("kvpush-compiling", flags=0)
    os.write(file, _TIME.pack(-math.inf) * len(Place))
    os.environ[FILE_VARIABLE] = f"/proc/{os.getpid()}/fd/{file}"


def note_compile(place: Place = Place.THIS_POD) -> None:
    with contextlib.suppress(KeyError, FileNotFoundError), open(os.environ[FILE_VARIABLE], "r+b") as file:  # noqa: PTH123
        os.pwrite(file.fileno(), _TIME.pack(time.monotonic()), place)


def compiled_at(*places: Place) -> float:
    """Returns when a compile was last seen, by the monotonic clock. With no place given, it is in any."""
    with contextlib.suppress(KeyError, FileNotFoundError), open(os.environ[FILE_VARIABLE], "rb") as file:  # noqa: PTH123
        times = file.read()
        return max(float(_TIME.unpack_from(times, place)[0]) for place in places or Place)
    return -math.inf  # vLLM runs without the launcher, or that has ended


def is_compiling(*places: Place) -> bool:
    return time.monotonic() - compiled_at(*places) < FRESH_SECONDS


def watch(sees_a_compile: Callable[[], bool]) -> None:
    """Starts a thread that looks for as long as the process lives."""

    def keep_looking() -> None:
        while True:
            if sees_a_compile():
                note_compile()
            time.sleep(LOOK_SECONDS)

    threading.Thread(target=keep_looking, name="kvpush-compiling", daemon=True).start()


def a_thread_compiles() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    calls = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    return any(module in COMPILER_MODULES for module, _ in calls - {AUTOTUNER_LAUNCH})


def a_child_compiles() -> bool:
    """Only a compiler that is at work counts. Its parents wait for it, and one that hangs is asleep."""
    import psutil  # which only an engine has

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name() in COMPILER_PROGRAMS and child.status() in (
                psutil.STATUS_RUNNING,
                psutil.STATUS_DISK_SLEEP,
            ):
                return True
    return False
