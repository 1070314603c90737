"""What is learned from vLLM's descriptor code moves the very bytes that it would, in fewer pieces."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpush_connector.compatibility import UnknownVllm
from kvpush_connector.vllm_adapter.recorder import DescriptorRecorder

OUR_BLOCKS, THEIR_BLOCKS, PAGE = 9, 12, 4


class Vllm:
    """Writes as vLLM does, with a descriptor for each layer of each block. `layers` lists those of each cache group."""

    def __init__(self, layers, our_layout, their_layout):
        self.layers, self.recorder, self.count = layers, DescriptorRecorder(None), sum(map(len, layers))
        self.ours = self.recorder.prep_xfer_dlist("us", self.rows(our_layout, OUR_BLOCKS, 1000), "VRAM")
        self.theirs = self.recorder.prep_xfer_dlist("peer", self.rows(their_layout, THEIR_BLOCKS, 5000), "VRAM")

    def rows(self, layout, blocks, base):
        by_layer, by_block = (blocks * PAGE, PAGE) if layout == "LBHNC" else (PAGE, self.count * PAGE)
        return [(base + layer * by_layer, PAGE, 0, by_block, blocks) for layer in range(self.count)]

    def indexes(self, group, source, target):
        layers = np.array(self.layers[group], int)
        return layers * OUR_BLOCKS + source, layers * THEIR_BLOCKS + target

    def write_block(self, group, source, target):
        sources, targets = self.indexes(group, source, target)
        self.recorder.make_prepped_xfer("WRITE", self.ours, sources, self.theirs, targets, notif_msg=b"")

    def learn(self):
        return self.recorder.learn(self.write_block, len(self.layers), OUR_BLOCKS, THEIR_BLOCKS)["peer"]


def moved_bytes(lists, indexes):
    (sources, sizes), (targets, _) = (each.locate(chosen) for each, chosen in zip(lists, indexes, strict=True))
    return [(s + n, t + n) for s, t, size in zip(sources, targets, sizes, strict=True) for n in range(size)]


layouts = st.sampled_from(["LBHNC", "BLHNC"])
blocks = st.lists(st.tuples(st.integers(0, OUR_BLOCKS - 1), st.integers(0, THEIR_BLOCKS - 1)), max_size=4)


@given(
    st.sampled_from([[[0, 1, 2], [3, 4]], [[0, 2], [1, 3]], [[0, 1], []]]), layouts, layouts, st.tuples(blocks, blocks)
)
def test_the_same_bytes_move(layers, our_layout, their_layout, pairs):
    """In the last of these a pipeline stage has no layer of one cache group."""
    vllm = Vllm(layers, our_layout, their_layout)
    learned = vllm.learn()
    lists = [vllm.recorder.prep_xfer_dlist("", rows, "") for rows in learned.rows()]
    source, target = (tuple(tuple(pair[side] for pair in group) for group in pairs) for side in (0, 1))
    by_vllm = [vllm.indexes(group, *pair) for group, each in enumerate(pairs) for pair in each]
    expected = [byte for indexes in by_vllm for byte in moved_bytes((vllm.ours, vllm.theirs), indexes)]
    assert sorted(moved_bytes(lists, learned.indexes(source, target))) == sorted(expected)


@pytest.mark.parametrize(("their_layout", "pieces"), [("BLHNC", 1), ("LBHNC", 80)])
def test_a_block_is_one_piece_if_both_caches_keep_its_layers_together(their_layout, pieces):
    assert len(Vllm([range(80)], "BLHNC", their_layout).learn().groups[0]) == pieces


def test_blocks_that_are_not_evenly_spaced_are_refused():
    vllm = Vllm([[0]], "LBHNC", "LBHNC")
    vllm.theirs = vllm.recorder.prep_xfer_dlist("peer", [(0, PAGE, 0, PAGE, 6), (999, PAGE, 0, PAGE, 6)], "VRAM")
    with pytest.raises(UnknownVllm, match="not evenly spaced"):
        vllm.learn()
