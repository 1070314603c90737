"""Which adapters' files a pod keeps. tests/engines loads them into real vLLM."""

import time
from types import SimpleNamespace

import pytest

from kvpush_connector import contract
from kvpush_connector.adapter_report import RETIRED_SECONDS
from kvpush_connector.files import adapters
from kvpush_connector.files.adapters import AdapterFiles, folder_of


@pytest.mark.parametrize("is_held", [True, False])
def test_a_version_that_is_no_longer_wanted_stays_for_as_long_as_an_engine_holds_it(tmp_path, monkeypatch, is_held):
    monkeypatch.setenv(contract.ADAPTERS_FOLDER_VARIABLE, str(tmp_path))
    folder_of("old").mkdir()
    files, began = AdapterFiles(), time.monotonic()
    for now in (began + number * RETIRED_SECONDS for number in range(6)):
        monkeypatch.setattr(adapters, "time", SimpleNamespace(monotonic=lambda now=now: now))
        files.keep(["old"] * is_held)
        files._remove_unused(now)
    assert folder_of("old").exists() == is_held
