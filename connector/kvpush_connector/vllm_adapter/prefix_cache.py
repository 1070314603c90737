"""vLLM's prefix cache, by the hashes of its blocks. It does not import vLLM.

A block's hash covers every token up to its end, and the request's salt, adapter and media. So a block that is moved
under its hash is found by exactly the requests that would have found it where it was.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvpush_connector.handoff.messages import Blocks, Ranges
from kvpush_connector.vllm_adapter import protocols

FULL, WINDOW = "FullAttentionManager", "SlidingWindowManager"


@dataclass(frozen=True)
class Hit:
    """The cached blocks that a request would start from. A window's are only its last few."""

    length: int  # in blocks
    ranges: Ranges
    blocks: Blocks
    is_in_use: bool  # so a step that is under way may still be computing some


class PrefixCache:
    """`is_cached` only reads, and any thread may call it. The rest is for the core's own thread."""

    def __init__(self, cache: protocols.CacheManager, engine: protocols.EngineCore, has_tier: bool) -> None:
        self._pool, self._coordinator, self._engine, self.has_tier = (
            cache.block_pool,
            cache.coordinator,
            engine,
            has_tier,
        )
        self.block_tokens = self._pool.hash_block_size
        # A group with larger blocks has other hashes, which nothing here handles.
        managers = cache.coordinator.single_type_managers
        kinds = [type(each).__name__ if each.block_size == self.block_tokens else None for each in managers]
        self._full_group = kinds.index(FULL) if FULL in kinds else 0
        self.can_be_followed = self._pool.enable_caching and FULL in kinds
        self.has_window = WINDOW in kinds
        self.holds_only_attention = self.can_be_followed and set(kinds) <= {FULL, WINDOW}

    def is_cached(self, block_hash: bytes) -> bool:
        """Whether its full-attention layers' KV is here, in the GPU or in the CPU's tier."""
        key = _key(block_hash, self._full_group)
        if key in self._pool.cached_block_hash_to_block._cache:
            return True
        return self._tier is not None and self._tier.manager.lookup(key, None).name != "MISS"

    def find(self, hashes: Sequence[bytes], first: int = 0) -> Hit:
        """Returns the longest hit in the GPU, without the blocks before `first`."""
        groups, tokens, *_ = self._coordinator.find_longest_cache_hit(list(hashes), len(hashes) * self.block_tokens)
        length = tokens // self.block_tokens
        found = [[block for block in group[first:length] if not block.is_null] for group in groups]
        ranges = tuple((length - len(blocks), length) for blocks in found)
        if [[block.block_hash for block in blocks] for blocks in found] != _keys(hashes, ranges):
            return Hit(0, ((0, 0),) * len(groups), ((),) * len(groups), False)  # they are not where we take them to be
        ids = tuple(tuple(block.block_id for block in blocks) for blocks in found)
        return Hit(length, ranges, ids, any(block.ref_cnt for blocks in found for block in blocks))

    def allocate(self, ranges: Ranges, spare_blocks: int) -> Blocks | None:
        """Takes pinned blocks for that KV to land in, if that leaves so many free."""
        counts = [stop - start for start, stop in ranges]
        if sum(counts) + spare_blocks > self._pool.get_num_free_blocks():
            return None
        return tuple(tuple(block.block_id for block in self._pool.get_new_blocks(count)) for count in counts)

    def is_being_stored(self, blocks: Blocks) -> bool:
        """Whether the tier still copies what these held. Ask no sooner than the step after they were allocated.

        vLLM waits for that itself only for the blocks that it gives to a request.
        """
        pending = self._tier._block_id_to_pending_jobs if self._tier else {}
        return any(block in pending for group in blocks for block in group)

    def insert(self, hashes: Sequence[bytes], ranges: Ranges, blocks: Blocks) -> None:
        """Caches blocks whose KV has all landed."""
        for (start, _), keys, ids in zip(ranges, _keys(hashes, ranges), blocks, strict=True):
            for count, (key, block) in enumerate(zip(keys, ids, strict=True), start + 1):
                self._pool._insert_block_hash(key, self._pool.blocks[block], count * self.block_tokens)

    def evict_first(self, hashes: Sequence[bytes]) -> None:
        """Has these blocks' room used before any other's, unless a request has them."""
        cached, groups = self._pool.cached_block_hash_to_block, range(len(self._coordinator.single_type_managers))
        found = (cached.get_one_block(_key(each, group)) for each in reversed(hashes) for group in groups)
        blocks = [block for block in found if block and not block.ref_cnt]
        self._pool.touch(blocks)
        self._pool.free_blocks(blocks, evict_first=True)

    @cached_property
    def _tier(self) -> protocols.TierScheduler | None:
        return self._engine.scheduler.connector.sub_connectors[-1].connector_scheduler if self.has_tier else None


def _key(block_hash: bytes, group: int) -> bytes:
    return block_hash + group.to_bytes(4)


def _keys(hashes: Sequence[bytes], ranges: Ranges) -> list[list[bytes]]:
    return [[_key(each, group) for each in hashes[start:stop]] for group, (start, stop) in enumerate(ranges)]
