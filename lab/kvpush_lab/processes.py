"""Starts, waits for and stops the programs that the lab runs. Nothing goes through a shell."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

from kvpush_connector.lone_server import PR_SET_PDEATHSIG
from kvpush_lab.errors import LabError

T = TypeVar("T")
Word = str | Path | int
libc = ctypes.CDLL(None, use_errno=True)


def run(*command: Word, env: Mapping[str, str] | None = None, stdin: str | None = None, cwd: Path | None = None) -> str:
    """Run a program to its end, and return what it printed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, env=env, input=stdin, cwd=cwd, text=True, capture_output=True, check=False)
    if done.returncode:
        raise LabError(f"{' '.join(words)} failed:\n{(done.stderr or done.stdout)[-3000:].strip()}")
    return done.stdout


class Daemon:
    """A program in a process group of its own, with its output in a log. By default it dies with the lab."""

    def __init__(
        self, command: Sequence[Word], log: Path, env: Mapping[str, str] | None = None, outlive_us: bool = False
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=None if outlive_us else lambda: libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
            )

    @property
    def pid(self) -> int:
        return self.process.pid

    def check_running(self) -> None:
        if self.process.poll() is not None:
            raise LabError(f"{self.log.stem} exited with status {self.process.returncode}. {log_tail(self.log)}")

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def processes(self) -> list[int]:
        """Lists its own process, and all that descend from it."""
        parents = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                parents[int(folder.name)] = int(process_status(int(folder.name), "PPid"))
        family = [self.pid]
        for member in family:
            family += [process for process, parent in parents.items() if parent == member]
        return family

    def peak_mib(self) -> float:
        """Adds up the peaks of its processes, although they may have come at different times."""
        return sum(int(process_status(each, "VmHWM").split()[0]) for each in self.processes()) / 1024

    def cpu_seconds(self) -> float:
        times = (Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()[11:13] for each in self.processes())
        return sum(int(user) + int(system) for user, system in times) / os.sysconf("SC_CLK_TCK")

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()


def process_status(process: int, name: str) -> str:
    return Path(f"/proc/{process}/status").read_text().partition(f"{name}:")[2].partition("\n")[0].strip()


def workers_among(processes: list[int]) -> list[int]:
    """Picks the processes that run an engine's model. It has them only with the `mp` executor."""
    found = [each for each in processes if process_status(each, "Name").startswith("VLLM::Worker")]
    if not found:
        raise LabError("the engine has no worker process")
    return found


def supervise(daemons: Sequence[Daemon]) -> NoReturn:
    """Watches the daemons as a namespace's first process, which must also collect its orphans."""
    while True:
        ended, status = os.wait()
        for daemon in daemons:
            if daemon.pid == ended:
                raise LabError(f"{daemon.log.stem} exited with status {status}. {log_tail(daemon.log)}")


def log_tail(log: Path, lines: int = 25) -> str:
    return f"{log} ends:\n" + "\n".join(log.read_text(errors="replace").splitlines()[-lines:])


def wait_until(
    condition: Callable[[], T | None],
    what: str,
    timeout: float = 60,
    needs: Sequence[Daemon] = (),
    interval: float = 0.1,
) -> T:
    """Return the condition's first true value. Fails early if a daemon that it needs exits."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        for daemon in needs:
            daemon.check_running()
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:.0f} s for {what}")
        time.sleep(interval)
    return result


def free_port() -> int:
    """A loopback port below the ephemeral range, so that no outgoing connection takes it before its server starts."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise LabError("no free port on loopback")


_ports = iter(range(20_000 + os.getpid() % 100 * 100, 32_000))  # two labs at once start far apart
