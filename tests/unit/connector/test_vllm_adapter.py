"""How the adapter decides that it knows a vLLM, and that nothing else in the connector leans on one."""

import ast
from pathlib import Path
from typing import Protocol

import pytest

import kvpush_connector
from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.vllm_adapter.checks import require

CONNECTOR = Path(kvpush_connector.__file__).parent


@pytest.mark.parametrize("version", ["0.33.0", "0.35.0rc1", "0.35.0.dev3", "0.36.0", "0.36.0.dev12+gabc", "0.350.0"])
def test_an_unknown_vllm_is_refused_with_the_way_out(version):
    with pytest.raises(UnknownVllm, match=r"0\.34\.0 and 0\.35\.0.*kvTransfer\.connector: NixlPush"):
        check_vllm_version(version)


@pytest.mark.parametrize("version", ["0.34.0+cu130", "0.34.2", "0.35.0.post1", "0.35.1.dev7+gabc.d20261201"])
def test_patch_releases_and_local_builds_of_a_qualified_version_are_accepted(version):
    assert check_vllm_version(version) is None


class Pool(Protocol):
    size: int

    def _free(self, blocks): ...


def pool(**members):
    return type("BlockPool", (), members)()


def test_a_part_of_vllm_that_has_changed_is_named():
    require(pool(size=1, _free=lambda self, blocks, added_later=None: None), Pool)
    with pytest.raises(UnknownVllm, match="BlockPool lacks size"):
        require(pool(_free=lambda self, blocks: None), Pool)
    with pytest.raises(UnknownVllm, match="BlockPool has another _free"):
        require(pool(size=1, _free=lambda self, request, blocks: None), Pool)


def nodes_in(*folders):
    files = [file for folder in folders for file in (CONNECTOR / folder).glob("*.py")]
    assert files
    return [(file.name, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]


def test_outside_the_adapter_no_code_reads_a_private_name_or_a_request_of_vllms():
    attributes = [(name, n) for name, n in nodes_in(".", "engine", "handoff", "transport") if type(n) is ast.Attribute]
    private = [(name, node) for name, node in attributes if node.attr[0] == "_" and node.attr[:2] != "__"]
    assert [(name, node.attr) for name, node in private if ast.unparse(node.value) != "self"] == []
    assert [name for name, node in attributes if node.attr == "raw"] == []


def test_no_object_of_vllms_is_typed_as_any():
    assert [name for name, node in nodes_in("engine", "vllm_adapter") if getattr(node, "id", "") == "Any"] == []
