import json
import subprocess
import sys
from itertools import pairwise

import pytest

from kvpush_connector.contract import engine_name, mint_engine_id
from kvpush_connector.fabric import visible_efas
from kvpush_connector.launcher import vllm_arguments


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


def test_it_handles_sigterm_during_its_checks_since_the_kernel_would_drop_that_for_a_containers_first_process():
    stopped_in_a_check = """
import signal, sys
from kvpush_connector import launcher
launcher._check = lambda config: (signal.raise_signal(signal.SIGTERM), sys.exit("it went on"))
launcher.main()
"""
    arguments = ["model", "--kv-transfer-config", '{"kv_connector": "KVPushConnector"}']
    assert subprocess.run([sys.executable, "-c", stopped_in_a_check, *arguments], check=False).returncode == 0
