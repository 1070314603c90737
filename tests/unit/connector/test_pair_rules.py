import pytest
from msgspec.structs import replace

from kvpush_connector.contract import Connector, Identity, Layout, Role
from kvpush_connector.pair_rules import why_cannot_pair


def engine(role, ranks, connector=Connector.KV_PUSH, **layout):
    plain = {"block_tokens": 16, "chunk_tokens": 2048, "max_tokens": 4096, "dtype": "bfloat16", "kv_heads": 8}
    return Identity("id", role, connector, "host", 5600, ranks, layout=Layout(**plain | layout))


def why(prefill, decode, **both):
    return why_cannot_pair(engine(Role.PREFILL, prefill, **both), engine(Role.DECODE, decode, **both))


@pytest.mark.parametrize(
    ("sizes", "layout", "words"),
    [
        ((4, 8), {"kv_heads": 4}, "lower decode's to 4"),  # Qwen3-235B
        ((1, 2), {"kv_heads": 1}, "KV heads (1)"),
        ((8, 4), {"kv_heads": 4, "connector": Connector.NIXL_PULL}, "lower prefill's to 4"),
        ((1, 2), {"has_state": True, "mamba_groups": 1}, "wrong tokens"),
        ((2, 1), {"has_state": True, "mamba_groups": 1, "connector": Connector.NIXL_PULL}, "wrong tokens"),
        ((1, 2), {"is_nvfp4": True, "connector": Connector.NIXL_PULL}, "NVFP4"),
        ((1, 2), {"kv_heads": None, "has_gqa_draft": True}, "GQA draft"),
        ((2, 3), {}, "neither is a multiple"),
    ],
)
def test_tensor_sizes_that_cannot_work_are_refused_with_the_fix(sizes, layout, words):
    assert words in why(*sizes, **layout)
    assert "parallelism.tensor" in why(*sizes, **layout)
    assert why(sizes[0], sizes[0], **layout) is None


@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        ((1, 8), {}),
        ((8, 4), {"kv_heads": 4, "is_nvfp4": True}),
        ((1, 8), {"kv_heads": None}),
        ((1, 2), {"mamba_groups": 2}),
    ],
)
def test_near_misses_pair(sizes, layout):
    assert why(*sizes, **layout) is None


@pytest.mark.parametrize("connector", [Connector.NIXL_PUSH, Connector.NIXL_PULL])
def test_a_stock_connector_never_pairs_with_a_sliding_window_on_any_vllm(connector):
    assert "wrong tokens" in why(1, 1, connector=connector, window_tokens=128)
    unqualified = [replace(engine(role, 1, connector), layout=None, has_sliding_window=True) for role in Role]
    assert "KVPush" in why_cannot_pair(*unqualified)
    assert why(1, 1, window_tokens=128) is why(1, 1, connector=connector, window_tokens=4096) is None


def test_engines_with_different_internal_keys_do_not_pair():
    assert "restartToken" in why_cannot_pair(
        replace(engine(Role.PREFILL, 1), key_fingerprint="a"), engine(Role.DECODE, 1)
    )


def test_engines_that_disagree_are_refused_with_the_flag():
    def why_not(**decodes):
        return why_cannot_pair(
            engine(Role.PREFILL, 1, shared_settings=(("--dtype", "float16"),)), engine(Role.DECODE, 1, **decodes)
        )

    assert "--block-size" in why_not(block_tokens=32)
    assert "--dtype is float16, and decode's is bfloat16" in why_not(shared_settings=(("--dtype", "bfloat16"),))
    assert why_not(shared_settings=(("--added-later", "1"),)) is None


def test_an_engine_of_the_first_release_pairs_as_it_did():
    old = Identity("id", Role.DECODE, Connector.KV_PUSH, "host", 5600, 2)
    assert why_cannot_pair(engine(Role.PREFILL, 1, kv_heads=1), old) is None


def test_an_engine_that_names_no_protocol_pairs_with_none_that_does():
    prefill, decode = replace(engine(Role.PREFILL, 2), protocol_version=5), engine(Role.DECODE, 2)
    assert "restartToken" in why_cannot_pair(prefill, decode)
    assert why_cannot_pair(prefill, replace(decode, protocol_version=4)) is None


def test_a_pipeline_cannot_push_a_sliding_window_to_more_ranks():
    prefill = replace(engine(Role.PREFILL, 1, window_tokens=128), pipeline_parallel_size=2)
    assert "sliding window" in why_cannot_pair(prefill, engine(Role.DECODE, 2))
