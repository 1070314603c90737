"""Runs the one `vllm serve` of an engine that is no group, and stops it at once if it has yet to serve.

vLLM handles SIGTERM only during some of its start, and then waits for its ranks, which may be loading for an hour. So
the launcher stays on as the container's first process.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

SERVED_FILE_VARIABLE = "KVPUSH_SERVED_FILE"
PR_SET_PDEATHSIG = 1


def note_first_request() -> None:
    """Call it in the API server. From then on, SIGTERM drains the engine."""
    if file := os.environ.get(SERVED_FILE_VARIABLE):
        Path(file).write_text("served")


def run_lone_server(command: list[str]) -> int:
    """Returns the container's exit status."""
    import psutil  # which only an engine has

    served, libc = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('kvpush-served')}"), ctypes.CDLL(None)
    server = subprocess.Popen(
        command,
        env=os.environ | {SERVED_FILE_VARIABLE: str(served)},
        preexec_fn=lambda: libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL),  # so that it never outlives the launcher
    )

    def stop(number: int, _: object) -> None:
        if served.read_text():
            return os.kill(server.pid, number)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        sys.exit(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    while True:
        ended, status = os.wait()  # a container's first process also collects its orphans
        if ended == server.pid:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code  # as a container that ends by a signal reports it
