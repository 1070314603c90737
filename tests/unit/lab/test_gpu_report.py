"""What `make test-gpu` says to a machine that cannot run it, and what its report shows and hides."""

import socket
from xml.sax.saxutils import quoteattr

import pytest

from kvpush_lab import paths
from kvpush_lab.errors import UnsupportedMachine
from kvpush_lab.gpu.machine import Gpu, find_gpu
from kvpush_lab.gpu.report import log_excerpt, read_results, render


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


def test_the_gpu_is_the_first_visible_one(nvidia_smi, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    nvidia_smi('test "$1" = --id=3 && echo "NVIDIA H200, 580.95.05, 9.0, 143771 MiB"')
    assert find_gpu() == Gpu("NVIDIA H200", "580.95.05", "9.0", "143771 MiB")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "has no nvidia-smi"),
        ("echo No devices were found; exit 6", "No devices were found"),
        ('echo "NVIDIA L4, 550.54.15, 8.9, 23034 MiB"', "driver 580 or newer, and this one is 550.54.15"),
    ],
)
def test_a_machine_that_cannot_run_it_is_told_why(nvidia_smi, script, message):
    if script:
        nvidia_smi(script)
    with pytest.raises(UnsupportedMachine, match=message):
        find_gpu()


def test_the_report_has_a_failures_first_error_and_nothing_personal(tmp_path):
    log = tmp_path / "decode-0.log"
    personal = f"{paths.CHECKOUT}/a.py on {socket.gethostname()} via http://me:hunter2@proxy.invalid"
    log.write_text("\n".join(["ValueError: the cause", *["noise"] * 500, personal]))
    junit = f"""<testsuite>
        <testcase name="test_split[dense]" time="3.2">
            <properties><property name="difference" value="0.002"/></properties>
        </testcase>
        <testcase name="test_split[fp8]" time="41">
            <properties><property name="log" value={quoteattr(log_excerpt(log))}/></properties>
            <error>decode-0 exited</error>
        </testcase>
    </testsuite>"""
    lines = render({"GPU": "NVIDIA H200"}, read_results(junit), has_passed=False).splitlines()
    assert lines[0].endswith("FAILED (1 of 2 passed)")
    assert {"passed     3 s  dense: split (difference 0.002)", "FAILED    41 s  fp8: split"} <= set(lines)
    assert {"decode-0 exited", "ValueError: the cause"} <= set(lines)
    assert lines[-1] == "<checkout>/a.py on <host> via http://<hidden>@proxy.invalid"
    assert len(lines) < 60
