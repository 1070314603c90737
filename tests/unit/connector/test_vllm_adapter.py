"""How the adapter decides that it knows a vLLM, and that nothing else in the connector leans on one."""

import ast
from pathlib import Path
from types import SimpleNamespace
from typing import Protocol

import msgspec
import pytest

import kvpush_connector
from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.vllm_adapter.checks import differences
from kvpush_connector.vllm_adapter.first_token import is_portable
from kvpush_connector.vllm_adapter.kv_layout import Page, RankCache, choose_layout, is_sparse

CONNECTOR = Path(kvpush_connector.__file__).parent


@pytest.mark.parametrize("version", ["0.33.0", "0.35.0rc1", "0.35.0.dev3", "0.37.0", "0.37.0.dev12+gabc", "0.350.0"])
def test_an_unknown_vllm_is_refused_with_the_way_out(version):
    with pytest.raises(UnknownVllm, match=r"0\.34\.0, 0\.35\.0, 0\.36\.0.*kvTransfer\.connector: NixlPush"):
        check_vllm_version(version)


@pytest.mark.parametrize("version", ["0.34.0+cu130", "0.34.2", "0.35.0.post1", "0.35.1.dev7+gabc.d20261201"])
def test_patch_releases_and_local_builds_of_a_qualified_version_are_accepted(version):
    assert check_vllm_version(version) is None


class Pool(Protocol):
    size: int

    def _free(self, blocks): ...


def changes(**members):
    return list(differences(type("BlockPool", (), members), Pool))


def test_each_part_of_vllm_that_has_changed_is_named():
    def set_size(self):
        self.size = 1

    assert changes(size=1, _free=lambda self, blocks, added_later=None: None) == []
    assert changes(_build=set_size, _free=lambda self, blocks: None) == []
    assert changes() == ["BlockPool lacks size", "BlockPool lacks _free"]
    for other in (lambda self, request, blocks: None, lambda self, blocks, needed: None, lambda self: None):
        (change,) = changes(size=1, _free=other)
        assert change.startswith("BlockPool._free now takes (self")


@pytest.mark.parametrize(("module", "alias"), [("protocols", "engine"), ("server_protocols", "server")])
def test_every_protocol_is_held_against_vllm_at_start_up(module, alias):
    def nodes_of(name):
        return list(ast.walk(ast.parse((CONNECTOR / "vllm_adapter" / f"{name}.py").read_text())))

    declared = {node.name for node in nodes_of(module) if type(node) is ast.ClassDef}
    keys = [ast.unparse(key) for node in nodes_of("expectations") if type(node) is ast.Dict for key in node.keys]
    checked = {key.removeprefix(f"{alias}.") for key in keys}
    assert declared - checked <= {"Tensor", "GpuEvent", "AppState"}  # PyTorch's, and one that has no class


def test_a_sampling_setting_that_kvpush_does_not_know_keeps_prefills_token_from_being_used():
    fields = [("temperature", float, 0), ("seed", object, None), ("top_k", int, 0), ("renamed_logprobs", object, None)]
    settings = msgspec.defstruct("SamplingParams", fields)
    assert (is_portable(settings(top_k=5)), is_portable(settings(renamed_logprobs=0))) == (True, False)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"tokens_per_state": 1, "cache_role": "indexer"}, True),
        ({"tokens_per_state": 4}, True),  # the indexer of qwen4_exp, on 0.34
        ({"tokens_per_state": 1, "cache_role": "sparse"}, False),  # dense MLA, on 0.34
        ({"tokens_per_state": -1}, False),  # Mamba
    ],
)
def test_sparse_attention_is_known_by_its_caches(layer, expected):
    assert is_sparse(SimpleNamespace(**layer)) == expected


BOTH, PAGE = ["BLHNC", "BHLNC"], Page(heads=2, tokens=64, size=2**16)


@pytest.mark.parametrize(
    ("ranks", "dtype", "layout"),
    [
        ([RankCache(BOTH, [PAGE])] * 2, "fp8", "BHLNC"),
        ([RankCache(BOTH, [PAGE._replace(heads=1)])], "auto", "BLHNC"),
        ([RankCache(BOTH, [PAGE]), RankCache(["BLHNC"], [PAGE])], "auto", "BLHNC"),
        ([RankCache([], [PAGE])], "auto", "LBHNC"),
        ([RankCache(BOTH, [PAGE])], "nvfp4", "LBHNC"),
        ([RankCache(BOTH, [PAGE], splits_blocks=True)], "auto", "LBHNC"),
        ([RankCache(BOTH, [PAGE]), RankCache(BOTH, [])], "auto", "LBHNC"),  # one stage has Mamba layers
        ([RankCache(BOTH, [PAGE]), RankCache(BOTH, [PAGE, PAGE._replace(size=1)])], "auto", "LBHNC"),  # or a drafter
    ],
)
def test_blocks_are_outermost_only_where_every_rank_can_have_that(ranks, dtype, layout):
    assert choose_layout(ranks, dtype) == layout


def nodes_in(*folders):
    files = [file for folder in folders for file in (CONNECTOR / folder).glob("*.py")]
    assert files
    return [(file.name, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


def test_outside_the_adapter_no_code_reads_a_private_name_or_a_request_of_vllms():
    attributes = [(name, n) for name, n in nodes_in(".", "engine", "handoff", "transport") if type(n) is ast.Attribute]
    private = [(name, node) for name, node in attributes if node.attr[0] == "_" and node.attr[:2] != "__"]
    assert [(name, node.attr) for name, node in private if ast.unparse(node.value) not in ("self", "sys")] == []
    assert [name for name, node in attributes if node.attr == "raw"] == []


def test_no_object_of_vllms_is_typed_as_any():
    assert [name for name, node in nodes_in("engine", "vllm_adapter") if getattr(node, "id", "") == "Any"] == []
