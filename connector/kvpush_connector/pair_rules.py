"""Which prefill and decode engines can hand KV to each other, judged from their identities.

vLLM starts engines that then fail every handoff, or that answer with wrong tokens. The router never uses such a pair,
and the operator says why in the resource's status.
"""

from functools import lru_cache

from kvpush_connector.contract import Connector, Identity, Layout

PEER_SLOTS = 255  # the peers that one NIXL agent can meet on libfabric, in its whole life
WORN_PEER_SLOTS = 200
EQUAL_SIZES = "Give both roles the same parallelism.tensor"


def why_cannot_pair(prefill: Identity, decode: Identity) -> str | None:
    """Returns the cause and the fix, a sentence each. Returns None if they can pair, as far as the identities show."""
    if prefill.has_other_weights_than(decode):
        return "They have loaded different weights. Change model.revision, which restarts every engine."
    if conflict := _started_differently(prefill, decode) or _stock_window(prefill):
        return conflict
    if not (prefill.layout and decode.layout):
        return None
    sizes = prefill.tensor_parallel_size, decode.tensor_parallel_size
    pushes = prefill.connector is not Connector.NIXL_PULL
    return (
        _disagreement(prefill.layout, decode.layout, pushes)
        or _uneven_split(prefill.layout, *sizes, pushes)
        or _uneven_pipeline(prefill, decode, pushes)
    )


def peer_slots(prefill_tensor: int, prefill_stages: int, decode_tensor: int) -> int:
    """How many of NIXL's peer slots one pair takes, on whichever side's ranks meet the more of the other's."""
    return max(prefill_stages * max(1, prefill_tensor // decode_tensor), decode_tensor // prefill_tensor)


def _started_differently(prefill: Identity, decode: Identity) -> str | None:
    if (prefill.protocol_version is None) != (decode.protocol_version is None):
        return "Their connectors have no protocol in common. Change engine.restartToken, which restarts every engine."
    if prefill.key_fingerprint != decode.key_fingerprint:
        return "They started with different internal keys. Change engine.restartToken, which restarts every engine."
    return None


def _stock_window(prefill: Identity) -> str | None:
    """Decode runs the prompt's last token again, which may need a block that vLLM has left out of the transfer.

    Every qualified vLLM has that fault, so an unknown one is taken to have it too. With a Mamba state, prefill stops a
    token short, which avoids it.
    """
    layout, has_window = prefill.layout, prefill.has_sliding_window
    if has_window is None:
        has_window = bool(layout and layout.window_tokens and layout.window_tokens < layout.max_tokens)
    if has_window and prefill.connector is not Connector.KV_PUSH and not (layout and layout.has_state):
        return (
            f"With a sliding window, vLLM's {prefill.connector} connector answers with wrong tokens."
            " Use kvTransfer.connector: KVPush, with a qualified vLLM."
        )
    return None


def _uneven_pipeline(prefill: Identity, decode: Identity, pushes: bool) -> str | None:
    has_window = prefill.layout and prefill.layout.window_tokens and prefill.layout.kv_heads
    fans_out = decode.tensor_parallel_size > prefill.tensor_parallel_size
    if pushes and prefill.pipeline_parallel_size > 1 and has_window and fans_out:
        return (
            "With a sliding window, vLLM cannot push from a pipeline to a decode engine of a larger tensor size."
            f" {EQUAL_SIZES}."
        )
    return None


@lru_cache(maxsize=256)
def _disagreement(prefill: Layout, decode: Layout, pushes: bool) -> str | None:
    decodes = dict(decode.shared_settings)
    for flag, value in prefill.shared_settings:
        if decodes.get(flag, value) != value:
            return f"Prefill's {flag} is {value}, and decode's is {decodes[flag]}. Set it once, in engine.args."
    if pushes and prefill.block_tokens != decode.block_tokens:
        return (
            f"Prefill's blocks hold {prefill.block_tokens} tokens and decode's {decode.block_tokens}, and a push needs"
            f" equal blocks. {EQUAL_SIZES}, or set a --block-size in engine.args that suits both."
        )
    return None


@lru_cache(maxsize=256)
def _uneven_split(layout: Layout, prefill: int, decode: int, pushes: bool) -> str | None:
    if prefill == decode:
        return None
    sizes = f"With tensor sizes {prefill} for prefill and {decode} for decode"
    if max(prefill, decode) % min(prefill, decode):
        return f"{sizes}, neither is a multiple of the other. {EQUAL_SIZES}."
    if layout.mamba_groups and layout.mamba_groups % max(prefill, decode):
        return (
            f"{sizes}, vLLM would cut up the Mamba state wrongly and answer with wrong tokens, because the model's"
            f" Mamba groups ({layout.mamba_groups}) do not divide among the ranks. {EQUAL_SIZES}."
        )
    if layout.has_gqa_draft and (pushes or prefill > decode):
        return f"{sizes}, vLLM cannot transfer the KV of a GQA draft model under an MLA model. {EQUAL_SIZES}."
    if layout.is_nvfp4 and layout.kv_heads and min(prefill, decode) < layout.kv_heads:
        return f"{sizes}, ranks hold different heads, and vLLM cannot cut an NVFP4 KV cache by head. {EQUAL_SIZES}."
    # The engine that starts a transfer serves only one of the other's ranks for each KV head.
    role, starter, other = ("decode", prefill, decode) if pushes else ("prefill", decode, prefill)
    if layout.kv_heads and other > max(starter, layout.kv_heads) and (pushes or not layout.has_state):
        return (
            f"{sizes}, {role} has more ranks than the model has KV heads ({layout.kv_heads}), and vLLM cannot transfer"
            f" KV that way. {EQUAL_SIZES}, or lower {role}'s to {max(starter, layout.kv_heads)}."
        )
    return None
