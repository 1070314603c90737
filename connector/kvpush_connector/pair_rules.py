"""Which prefill and decode engines can hand KV to each other, judged from their identities.

vLLM starts engines that then fail every handoff, or that answer with wrong tokens. The router never uses such a pair,
and the operator says why in the resource's status.
"""

from functools import lru_cache

from kvpush_connector.contract import Connector, Identity, Layout

EQUAL_SIZES = "Give both roles the same parallelism.tensor"


def why_cannot_pair(prefill: Identity, decode: Identity) -> str | None:
    """Returns the cause and the fix, a sentence each. Returns None if they can pair, or if either has no layout."""
    if not (prefill.layout and decode.layout):
        return None
    sizes = prefill.tensor_parallel_size, decode.tensor_parallel_size
    pushes = prefill.connector is not Connector.NIXL_PULL
    return _disagreement(prefill.layout, decode.layout, pushes) or _uneven_split(prefill.layout, *sizes, pushes)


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
