import json

import pytest

from kvpush_connector.contract import engine_name, mint_engine_id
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
