import json
import signal
import subprocess
import sys
from itertools import pairwise

import pytest

from kvpush_connector.contract import engine_name, mint_engine_id
from kvpush_connector.fabric import visible_efas
from kvpush_connector.launcher import vllm_arguments
from kvpush_connector.payload import install_payload
from kvpush_lab.processes import process_status, wait_until


def test_each_start_has_a_new_id_and_the_same_name():
    first, second = mint_engine_id("pod.example-0"), mint_engine_id("pod.example-0")
    assert first != second
    assert engine_name(first) == engine_name(second) == "pod.example-0"


def test_the_id_goes_into_the_transfer_config_and_other_arguments_pass_as_they_are():
    arguments = vllm_arguments(["model", "--kv-transfer-config", '{"kv_role": "kv_producer"}', "$(a; b)"], "id")
    assert json.loads(arguments[3]) == {"kv_role": "kv_producer", "engine_id": "id"}
    assert (arguments[:2], arguments[4]) == (["serve", "model"], "$(a; b)")


def test_a_missing_transfer_config_is_named():
    with pytest.raises(ValueError, match="--kv-transfer-config"):
        vllm_arguments(["model"], "id")


def test_only_efa_devices_that_the_container_was_given_are_counted(tmp_path):
    (tmp_path / "dev/infiniband").mkdir(parents=True)
    for number, driver in enumerate(["efa", "efa", "mlx5_core", "efa"]):
        (tmp_path / driver).mkdir(exist_ok=True)
        (device := tmp_path / f"sys/class/infiniband_verbs/uverbs{number}/device").mkdir(parents=True)
        (device / "driver").symlink_to(tmp_path / driver)
        if number:
            (tmp_path / f"dev/infiniband/uverbs{number}").touch()
    assert visible_efas(tmp_path) == 2


@pytest.mark.parametrize(
    ("address", "given", "hosts"),
    [("10.0.0.7", [], []), ("fd00::7", [], ["::"]), ("fd00::7", ["--host", "::1"], ["::1"])],
)
def test_a_pod_with_an_ipv6_address_listens_on_ipv6(address, given, hosts):
    arguments = vllm_arguments(["model", "--kv-transfer-config", "{}", *given], "id", address)
    assert [value for flag, value in pairwise(arguments) if flag == "--host"] == hosts


VLLM = """
import os, signal, sys, time
from kvpush_connector.lone_server import note_first_request
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1] == "loads" else lambda *_: sys.exit(7))
if sys.argv[1] != "loads":
    note_first_request()
print(os.getpid(), flush=True)
os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "crashes" else time.sleep(60)
"""


@pytest.mark.parametrize(("stage", "status"), [("loads", 0), ("serves", 7), ("crashes", 137)])
def test_a_server_is_killed_while_it_starts_and_drained_once_it_has_served(stage, status):
    launch = "import sys; from kvpush_connector.lone_server import *; sys.exit(run_lone_server(sys.argv[1:]))"
    command = [sys.executable, "-c", launch, sys.executable, "-c", VLLM, stage]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        if stage != "crashes":
            wait_until(lambda: int(process_status(launcher.pid, "SigCgt"), 16) >> (signal.SIGTERM - 1) & 1, "a handler")
            launcher.terminate()
        assert launcher.communicate(timeout=10) == (b"", None)  # the pipe closes only when the server has ended too
    assert launcher.returncode == status


def test_it_handles_sigterm_before_its_imports_since_the_kernel_would_drop_that_for_a_containers_first_process(
    tmp_path,
):
    script = install_payload(tmp_path)
    (tmp_path / "kvpush_connector" / "launcher.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    assert subprocess.run([sys.executable, script], check=False).returncode == 0
