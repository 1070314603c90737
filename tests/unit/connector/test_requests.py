from types import SimpleNamespace

from kvpush_connector.transfer_params import TransferParams
from kvpush_connector.vllm_adapter.request import Request, describe_prompt, read_transfer_params


def request(**changes):
    plain = {"prompt_token_ids": [1, 2, 3], "lora_request": None, "mm_features": [], "cache_salt": None}
    return Request(SimpleNamespace(request_id="id", prefill_stats=None, **plain | changes))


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
    assert TransferParams().handoff("cmpl-abc-0-9f3a77b1") == "cmpl-abc-0"
    assert TransferParams(handoff_id="given").handoff("cmpl-abc-0-9f3a77b1") == "given"


def test_a_bad_parameter_never_makes_a_resume_start_afresh_or_a_decode_leg_compute_its_prompt():
    params = read_transfer_params({"do_remote_prefill": True, "journal": [[[1], 1]], "first_token": None}, "id")
    assert params == TransferParams(do_remote_prefill=True, journal=[[[1], 1]])
