"""Chooses how the KV cache lies in memory, so that a push has large pieces. It does not import vLLM.

vLLM's NIXL connector gives each layer an array of its own, so a block is one small piece for each layer. A
block-outermost layout keeps a block's layers together. `VLLM_KV_CACHE_LAYOUT` overrules the choice. All three
layouts take the same memory, and pair with each other, in the smaller pieces.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvpush_connector.vllm_adapter.protocols import LayerSpec

# The letters give the order of Layer, Block, Head, tokeN and Channel. Within one layer of one block, all three agree.
BY_LAYER = "LBHNC"
BY_BLOCK = "BLHNC"
BY_BLOCK_AND_HEAD = "BHLNC"  # also keeps a head's layers together, so pieces stay large between unequal tensor sizes

# The other kinds of cache keep scales within a page, where their kernels expect to find them.
UNPACKED_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


class Page(NamedTuple):
    """One layer's part of a block."""

    heads: int
    tokens: int
    size: int


@dataclass(frozen=True)
class RankCache:
    """What one rank's layers and attention kernels need of the cache."""

    layouts: Sequence[str]  # the block-outermost ones that the kernels accept, and that vLLM can transfer
    pages: Collection[Page]  # none unless every layer holds each token's keys and values, or MLA's latent
    splits_blocks: bool = False  # into a kernel's smaller ones, which needs each layer's blocks side by side
    is_sparse: bool = False


def is_sparse(layer: LayerSpec) -> bool:
    """Sparse attention has an indexer's cache, or one that compresses several tokens into an entry.

    The role "sparse" would not do: vLLM 0.34 gives it to all of MLA, and gives other layers no role.
    """
    return getattr(layer, "cache_role", None) == "indexer" or layer.tokens_per_state > 1


def choose_layout(ranks: Sequence[RankCache], cache_dtype: str) -> str:
    """A hybrid model's blocks are long, so its pieces are large already. Other unusual caches stay as vLLM has them."""
    pages = {page for rank in ranks for page in rank.pages}
    if len(pages) != 1 or cache_dtype not in UNPACKED_DTYPES or any(r.splits_blocks or not r.pages for r in ranks):
        return BY_LAYER
    wanted = (BY_BLOCK_AND_HEAD, BY_BLOCK) if pages.pop().heads > 1 else (BY_BLOCK,)
    return next((name for name in wanted if all(name in rank.layouts for rank in ranks)), BY_LAYER)
