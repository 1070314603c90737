from types import SimpleNamespace

from kvpush_connector.handoff.requests import PrefillParams, handoff_id
from kvpush_connector.vllm_adapter.request import Request, describe_prompt


def request(**changes):
    plain = {"prompt_token_ids": [1, 2, 3], "lora_request": None, "mm_features": [], "cache_salt": None}
    return Request(SimpleNamespace(request_id="id", **plain | changes))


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
    assert len({describe_prompt(request(**variant).raw) for variant in variants}) == len(variants)
    assert (
        describe_prompt(request().raw) == describe_prompt(request().raw) != describe_prompt(request().raw, "one short")
    )


def test_with_no_id_of_its_own_a_handoff_goes_by_the_requests():
    assert handoff_id(PrefillParams(), "cmpl-abc-0-9f3a77b1") == "cmpl-abc-0"
    assert handoff_id(PrefillParams("given"), "cmpl-abc-0-9f3a77b1") == "given"
