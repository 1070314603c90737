"""Reports what a vLLM would break, qualified or not: first the names that the connector uses, then its behaviour."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kvpush_lab import paths
from kvpush_lab.engines import engine_environment
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.engine import PYTHON, VLLM_VARIABLE, fetch_engine, version_or_wheel, vllm_overlay
from kvpush_lab.progress import step
from kvpush_lab.stack import install_connector

# Between them they fail if decode computes a prompt, a token is wrong, a stream cannot resume, or a route is new.
TESTS = [
    f"tests/engines/test_{name}.py" for name in ("http_surface", "handoff", "layouts", "resume", "stock_connectors")
]


def check_vllm(vllm: str, with_engines: bool) -> bool:
    """Takes a version or a wheel's path. Prints what it finds, and returns whether it found nothing."""
    vllm = version_or_wheel(vllm)
    fetch_engine()
    os.environ[VLLM_VARIABLE] = vllm
    if changes := _changed_names():
        print("These parts of vLLM have changed. kvpush_connector/vllm_adapter uses them, and will not start:")
        print(*(f"  {change}" for change in changes), sep="\n")
        return False
    print("Every name that the connector uses is as expected.", flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=line", *TESTS]
    return not (with_engines and subprocess.run(tests, cwd=paths.CHECKOUT, check=False).returncode)


def _changed_names() -> list[str]:
    overlay = vllm_overlay().get("PYTHONPATH", "")
    with tempfile.TemporaryDirectory() as folder, step("Check the names"):
        install_connector(Path(folder))
        env = engine_environment("lo") | {"PYTHONPATH": os.pathsep.join(filter(None, (folder, overlay)))}
        env["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
        command = [str(PYTHON), "-P", "-m", "kvpush_connector.vllm_adapter.expectations"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode and not done.stdout:
        raise LabError(f"that vLLM does not load in the lab:\n{done.stderr[-3000:]}")
    return done.stdout.splitlines()
