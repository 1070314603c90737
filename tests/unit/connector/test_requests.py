from types import SimpleNamespace

import pytest

from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.handoff.requests import PrefillParams, describe_prompt, handoff_id


def request(**changes):
    plain = {"prompt_token_ids": [1, 2, 3], "lora_request": None, "mm_features": [], "cache_salt": None}
    return SimpleNamespace(**plain | changes)


def image(identifier, offset=1):
    return [SimpleNamespace(identifier=identifier, mm_position=SimpleNamespace(offset=offset, length=2))]


def test_whatever_changes_the_kv_changes_the_digest():
    variants = [
        {},
        {"prompt_token_ids": [1, 2, 4]},
        {"prompt_token_ids": [1, 2, 3, 0]},
        {"lora_request": SimpleNamespace(lora_name="a", lora_path="/a")},
        {"lora_request": SimpleNamespace(lora_name="a", lora_path="/b")},
        {"mm_features": image("cat")},
        {"mm_features": image("dog")},
        {"mm_features": image("dog", offset=0)},
        {"cache_salt": "tenant \ud800"},
    ]
    assert len({describe_prompt(request(**variant)) for variant in variants}) == len(variants)
    assert describe_prompt(request()) == describe_prompt(request())


def test_with_no_id_of_its_own_a_handoff_goes_by_the_requests():
    assert handoff_id(PrefillParams(), "cmpl-abc-0-9f3a77b1") == "cmpl-abc-0"
    assert handoff_id(PrefillParams("given"), "cmpl-abc-0-9f3a77b1") == "given"


@pytest.mark.parametrize("version", ["0.33.0", "0.35.1", "0.35.0rc1", "0.36.0.dev12+gabc"])
def test_an_unknown_vllm_is_refused_with_the_way_out(version):
    with pytest.raises(UnknownVllm, match=r"0\.34\.0 and 0\.35\.0.*kvTransfer\.connector: NixlPush"):
        check_vllm_version(version)


def test_a_local_build_of_a_qualified_version_is_accepted():
    assert check_vllm_version("0.34.0+cu130") is None
