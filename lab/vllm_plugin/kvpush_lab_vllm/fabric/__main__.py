"""Pushes each shape's KV over the modelled links, and prints one line of JSON for each shape and prompt."""

import gc
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from kvpush_connector.contract import Connector, Role
from kvpush_connector.handoff.messages import Blocks
from kvpush_lab_vllm.fabric.engines import Prefill, StockPrefill, start_decode
from kvpush_lab_vllm.fabric.link import FITTED, HALF_SPEED, PERFECT, Link
from kvpush_lab_vllm.fabric.shapes import SHAPES, Cache, Shape

PROMPT_TOKENS = (8192, 131_072)
PROBE_TOKENS = (512, 8)
REPEATS = 7
MEGABYTE = 2**20

_chance = random.Random(1)


def scattered_blocks(cache: Cache, tokens: int) -> tuple[Blocks, Blocks]:
    """Returns a prompt's source and target blocks, in caches whose free lists have lost all order."""
    count, pool = -(-tokens // cache.block_tokens), range(1, cache.plan.num_blocks)
    return (tuple(_chance.sample(pool, count)),), (tuple(_chance.sample(pool, count)),)


def time_pushes(rank: Prefill, cache: Cache, link: Link, tokens: int) -> tuple[float, float]:
    """Returns the medians of what `Prefill.push` does. Each push follows a probe, as on a pair that was idle."""
    rank.nixl.link, times = link, []
    for _ in range(REPEATS):
        for probe in PROBE_TOKENS:
            rank.push(*scattered_blocks(cache, probe))
        times.append(rank.push(*scattered_blocks(cache, tokens)))
    return median(seconds for seconds, _ in times), median(measured for _, measured in times)


def measure(shape: Shape, folder: Path, stack: ExitStack) -> Iterator[dict[str, object]]:
    ours, theirs = (Cache(shape, role, Connector.KV_PUSH, folder) for role in Role)
    stock_ours, stock_theirs = (Cache(shape, role, Connector.NIXL_PUSH, folder) for role in Role)
    decode, stock_decode = start_decode(theirs, False, stack), start_decode(stock_theirs, True, stack)
    ranks = [Prefill(ours, number, decode, stack) for number in range(ours.ranks)]
    stock = StockPrefill(stock_ours, 0, stock_decode, stack)
    stock.nixl.link = FITTED
    gc.freeze()  # as vLLM's workers do
    for tokens in PROMPT_TOKENS:
        blocks = scattered_blocks(ours, tokens)
        for rank in ranks:
            rank.nixl.link, rank.nixl.bytes_sent, rank.nixl.pieces_sent = PERFECT, 0, 0
            rank.push(*blocks)
        sent, needed = (
            sum(rank.nixl.bytes_sent for rank in ranks),
            theirs.ranks * theirs.block_bytes * len(blocks[0][0]),
        )
        size, pieces = ranks[0].nixl.bytes_sent, ranks[0].nixl.pieces_sent  # the first rank writes in every shape
        (perfect, measured), (_, slowed), (fitted, _) = (
            time_pushes(ranks[0], ours, link, tokens) for link in (PERFECT, HALF_SPEED, FITTED)
        )
        by_stock = min(stock.push(*scattered_blocks(stock_ours, tokens)) for _ in range(3))
        yield {
            "tokens": tokens,
            "layout": ours.layout,
            "piece_kib": size / pieces / 1024,
            "gigabytes_per_second": size / fitted / 1e9,
            "share_of_perfect_link": size / perfect / PERFECT.bytes_per_second,
            "share_of_fitted_link": size / fitted / (MEGABYTE / FITTED.seconds_for(np.array([MEGABYTE]))),
            "rate_vs_stock_push": by_stock / fitted,
            "bytes_sent_over_needed": sent / needed,
            "measured_slowdown_of_half_speed_link": slowed / measured,
        }


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        if block_tokens := int(sys.argv[1]):
            shape = replace(shape, block_tokens=shape.block_tokens or block_tokens)
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            for figures in measure(shape, Path(folder), stack):
                print(json.dumps({"shape": name, **figures}), flush=True)
