"""Runs the GPU runner's tests, and writes a report that a user can send us."""

import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from kvpush_lab import paths
from kvpush_lab.errors import LabError
from kvpush_lab.gpu.engines import DEVICE_VARIABLE, prepare
from kvpush_lab.gpu.machine import Device, check_tools, find_gpu
from kvpush_lab.processes import run

LOG_PROPERTY = "log"
LOG_LINES, FAILURE_LINES, LINE_LENGTH = 30, 30, 300
RAISED = re.compile(r"(^|[\])] )[\w.]*(Error|Exception): ")  # a traceback's last line, after vLLM's prefixes
TEST_SECONDS = 1200  # the first of a case starts its engines, which compile
PACKAGES = "vllm", "nixl", "torch", "triton", "flashinfer-python"
LIST_VERSIONS = """
import sys
from importlib import metadata
print(*(f"{each.name} {each.version}" for name in sys.argv[1:] for each in metadata.distributions(name=name)), sep=", ")
"""


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    seconds: float
    notes: list[str]
    evidence: list[str]  # of a failure: its traceback, and the logs


def run_tests(device: Device, output: Path, only: str = "") -> bool:
    """Prints and saves the report, and returns whether every test passed."""
    facts = _describe_machine(device)
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "tests/gpu_runner", "-m", "", "-k", only, "-v", "--tb=short"]
        command += [f"--timeout={TEST_SECONDS}", f"--junitxml={junit}", "-o", "junit_family=xunit1"]
        status = _run_pytest(command, os.environ | {DEVICE_VARIABLE: device})
        if not junit.exists():
            raise LabError(f"pytest exited with status {status}, and left no results")
        results = read_results(junit.read_text())
    has_passed = not status and all(result.outcome == "passed" for result in results)
    report = render(facts, results, has_passed)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(report)
    print(f"\n{report}\nThis report is saved in {output}")
    return has_passed


def _run_pytest(command: list[str], env: dict[str, str]) -> int:
    """If we are stopped, pytest is interrupted exactly once, so that it ends its engines and frees the GPU."""
    tests = subprocess.Popen(command, cwd=paths.CHECKOUT, env=env, stdout=sys.stderr, start_new_session=True)
    try:
        return tests.wait()
    finally:
        tests.send_signal(signal.SIGINT)  # which does nothing once it has exited
        tests.wait()


def _describe_machine(device: Device) -> dict[str, str]:
    facts = {"GPU": "none; the kernels ran in Triton's interpreter"}
    if device is Device.CUDA:
        gpu = find_gpu()
        check_tools()
        facts = {"GPU": f"{gpu.name}, {gpu.memory}, compute capability {gpu.capability}", "Driver": gpu.driver}
    python, backend, variables = prepare(device)
    try:
        commit = run("git", "describe", "--always", "--dirty", cwd=paths.CHECKOUT).strip()
    except (LabError, OSError):
        commit = "not a Git checkout"
    return facts | {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "kvpush": commit,
        "Engines": run(python, "-c", LIST_VERSIONS, *PACKAGES, env=variables).strip(),
        "NIXL backend": backend,
    }


def log_excerpt(log: Path) -> str:
    """Returns a log's end, and before that its first error, which the errors that follow from it would push out."""
    lines = [line for line in log.read_text(errors="replace").splitlines() if "] Route: " not in line]
    start = max(0, len(lines) - LOG_LINES)
    first = next((at for at, line in enumerate(lines[:start]) if RAISED.search(line)), None)
    cause = [] if first is None else [*lines[max(0, first - LOG_LINES // 2) : first + 1], "..."]
    return "\n".join([f"{log.name}:", *cause, *lines[start:]])


def read_results(junit: str) -> list[Result]:
    results = []
    for test in ElementTree.fromstring(junit).iter("testcase"):
        properties = [(each.attrib["name"], each.attrib["value"]) for each in test.iter("property")]
        faults = [each for each in test if each.tag in ("failure", "error", "skipped")]
        outcome = "passed" if not faults else "SKIPPED" if faults[0].tag == "skipped" else "FAILED"
        notes = [f"{name.replace('_', ' ')} {value}" for name, value in properties if name != LOG_PROPERTY]
        evidence = ["\n".join((fault.text or "").splitlines()[-FAILURE_LINES:]) for fault in faults]
        evidence += [value for name, value in properties if name == LOG_PROPERTY]
        name = re.sub(r"^test_(\w+)\[(.*)\]$", r"\2: \1", test.attrib["name"]).replace("_", " ")
        results.append(Result(name, outcome, float(test.get("time", 0)), notes, evidence))
    return results


def render(facts: dict[str, str], results: list[Result], has_passed: bool) -> str:
    passed = sum(result.outcome == "passed" for result in results)
    lines = [f"kvpush on vLLM's GPU runner: {'PASSED' if has_passed else 'FAILED'} ({passed} of {len(results)} passed)"]
    lines += ["", *(f"{name:14}{value}" for name, value in facts.items()), ""]
    for result in results:
        notes = f" ({', '.join(result.notes)})" if result.notes else ""
        lines.append(f"{result.outcome:8}{result.seconds:4.0f} s  {result.name}{notes}")
    shown: set[str] = set()  # when engines do not start, each test of their case has the same logs
    for result in results:
        if evidence := [each for each in result.evidence if each not in shown]:
            lines += ["", f"=== {result.name}", *(line for each in evidence for line in ["", *each.splitlines()])]
            shown.update(evidence)
    return "".join(f"{_anonymous(line)[:LINE_LENGTH]}\n" for line in lines)


def _anonymous(line: str) -> str:
    """Hides the user's folders, the host's name and any password in a URL. Engines get no other secret."""
    for folder, name in (paths.LAB, "<lab>"), (paths.CHECKOUT, "<checkout>"), (Path.home(), "<home>"):
        line = line.replace(f"{folder}/", f"{name}/") if folder.name else line
    line = re.sub(rf"(?<![\w.-]){re.escape(socket.gethostname())}(?![\w-])", "<host>", line)
    return re.sub(r"://[^/\s]+@", "://<hidden>@", line)
