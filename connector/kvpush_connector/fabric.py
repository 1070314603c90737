"""Checks, before the model loads, that KV can travel as the profile promises. It cannot tell if a peer is reachable."""

import subprocess
import sys
from pathlib import Path

CHECK_SECONDS = 120
AMAZON_EFA_DRIVER = "efa"
LOAD_LIBFABRIC = "import ctypes; ctypes.CDLL('libfabric.so.1')"
NO_LIBFABRIC = (
    "this image has no libfabric. Set engine.image to one with the EFA libraries, such as AWS's Deep Learning Container"
    " for vLLM"
)
# NIXL only warns of a backend that it could not load, and vLLM would find out after loading the model.
LOAD_BACKEND = """
import sys
from nixl._api import nixl_agent, nixl_agent_config
agent = nixl_agent("kvpush-check", nixl_agent_config(backends=[sys.argv[1]]))
sys.exit(None if sys.argv[1] in agent.backends else "NIXL has no such plugin, or the plugin lacks a library")
"""


class FabricUnavailable(RuntimeError):
    pass


def check_fabric(backend: str, promised_efas: int) -> None:
    visible = visible_efas() if promised_efas else 0
    if visible > promised_efas:
        print(
            f"kvpush: this pod asked for {promised_efas} EFA devices and sees {visible}, so it may use other pods'."
            " Turn off MOFED in the NVIDIA device plugin, and do not run it privileged",
            file=sys.stderr,
        )
    if visible < promised_efas:
        raise FabricUnavailable(
            f"this pod asked for {promised_efas} EFA devices and sees {visible}. Check the EFA driver and device plugin"
            " on its node, and do not mount /dev/infiniband from the host"
        )
    if failure := _failure_of(LOAD_BACKEND, backend):
        # Asked second, since the plugin may find libfabric by a path of its own.
        if backend == "LIBFABRIC" and _failure_of(LOAD_LIBFABRIC):
            raise FabricUnavailable(NO_LIBFABRIC)
        raise FabricUnavailable(f"NIXL's {backend} backend does not load. Check engine.image and engine.env: {failure}")


def check_libraries(backend: str) -> None:
    """Is the part of `check_fabric` that needs no device. Any other library that is missing may be the driver's."""
    is_missing = backend == "LIBFABRIC" and "libfabric.so.1: cannot open" in (_failure_of(LOAD_LIBFABRIC) or "")
    if is_missing and _failure_of(LOAD_BACKEND, backend):
        raise FabricUnavailable(NO_LIBFABRIC)


def visible_efas(root: Path = Path("/")) -> int:
    """Finds this container's EFA devices. sysfs lists all of the node's, but /dev has only the container's own."""
    given = (root / "dev/infiniband").glob("uverbs*")
    drivers = (root / "sys/class/infiniband_verbs" / device.name / "device/driver" for device in given)
    return sum(driver.resolve().name == AMAZON_EFA_DRIVER or not driver.exists() for driver in drivers)


def _failure_of(program: str, *arguments: str) -> str | None:
    """Runs a check in a process of its own, because these libraries can abort or hang, and says how it failed."""
    command = [sys.executable, "-P", "-c", program, *arguments]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=CHECK_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {CHECK_SECONDS} s"
    if not done.returncode:
        return None
    print(done.stdout, done.stderr, sep="", file=sys.stderr, flush=True)
    return (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"])[-1][:300]
