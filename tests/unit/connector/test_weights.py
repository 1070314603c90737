import contextlib
import json
import os
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants, errors

from kvpush_connector.contract import COMMIT_VARIABLE
from kvpush_connector.weights import HUB_TRIES, WeightsUnavailable, check_access, identify_weights

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def folder(tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").write_bytes(bytes(2**20))
    return model


@pytest.fixture
def branch(tmp_path, monkeypatch):
    """The main branch of org/model, in a hub cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for part in ("refs", f"snapshots/{FIRST}", f"snapshots/{SECOND}"):
        (tmp_path / "models--org--model" / part).mkdir(parents=True)
    (main := tmp_path / "models--org--model" / "refs" / "main").write_text(FIRST)
    return main


def fingerprint(*arguments):
    return identify_weights(list(map(str, arguments)))[0].fingerprint


def test_a_folder_is_known_by_every_byte_and_not_by_its_place_or_its_dates(folder):
    copy = shutil.copytree(folder, folder.with_name("copy"), copy_function=shutil.copyfile)
    (copy / "sync.log").write_text("new")
    assert fingerprint(copy) == fingerprint(folder)
    (copy / "model.safetensors").write_bytes(bytes(2**19) + b"\1" + bytes(2**19 - 1))
    assert fingerprint(copy) != fingerprint(folder)


def test_files_that_are_written_while_vllm_loads_them_are_noticed(folder):
    weights, _ = identify_weights([str(folder)])
    assert weights.changed_source() is None
    os.utime(folder / "model.safetensors", (1, 1))
    assert weights.changed_source() == str(folder)


@pytest.mark.parametrize("module", ["a={}", '{{"name": "a", "path": "{}"}}'])
def test_an_adapter_is_part_of_the_weights(folder, module):
    adapter = shutil.copytree(folder, folder.with_name("adapter"))
    before = fingerprint(folder, "--lora_mod", module.format(adapter), "--enable-lora")
    (adapter / "model.safetensors").write_text("tuned again")
    assert fingerprint(folder, f"--lora-modules={module.format(adapter)}") not in (before, fingerprint(folder))


def test_a_branch_is_resolved_once_and_the_resources_commit_wins(branch, monkeypatch):
    assert identify_weights(["org/model"])[1] == [f"--revision={FIRST}"]
    branch.write_text(SECOND)
    assert fingerprint("org/model", "--revision", "main") == SECOND
    monkeypatch.setenv(COMMIT_VARIABLE, FIRST)
    weights, flags = identify_weights(["org/model", "--revision", "main", "--tokenizer=org/other"])
    assert (weights.commit, flags) == (FIRST, [f"--revision={FIRST}", "--tokenizer-revision=main"])


def test_vllm_gets_the_very_snapshot_of_an_adapter_on_the_hub(branch, folder):
    _, (flag, module) = identify_weights([str(folder), "--lora-modules", "a=org/model"])
    assert (flag, json.loads(module)["path"][-40:]) == ("--lora-modules", FIRST)


def test_a_speculator_is_known_by_its_verifier_too_and_gets_no_revision(branch, folder):
    config = {"speculators_config": {"verifier": {"name_or_path": str(folder)}}}
    (branch.parents[1] / "snapshots" / FIRST / "config.json").write_text(json.dumps(config))
    weights, flags = identify_weights(["org/model"])
    (folder / "model.safetensors").write_text("tuned")
    assert (weights.commit, flags) == (None, []) and fingerprint("org/model") != weights.fingerprint


@pytest.mark.parametrize("model", ["org/absent", "/no/such/folder"])
def test_a_source_that_cannot_be_read_is_refused(branch, model):
    with pytest.raises(WeightsUnavailable):
        identify_weights([model])


@pytest.mark.parametrize("outage", [3, 99])
def test_a_preflight_waits_out_a_short_outage_of_the_hub(branch, monkeypatch, outage):
    answers = iter([errors.LocalEntryNotFoundError("out of reach")] * outage)

    def name(*_):
        if error := next(answers, None):
            raise error
        return FIRST

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("kvpush_connector.weights._name", name)
    monkeypatch.setattr("kvpush_connector.weights.HUB_RETRY_SECONDS", 0)
    monkeypatch.setenv(COMMIT_VARIABLE, FIRST)
    with pytest.raises(WeightsUnavailable, match="out of reach") if outage > HUB_TRIES else contextlib.nullcontext():
        assert check_access(["org/model"]) == [f"--revision={FIRST}"]


def test_a_path_in_s3_is_known_by_its_etags(monkeypatch):
    etags, asked = ["a"], []

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            entry = f"<Contents><Key>llama/model.safetensors</Key><ETag>{etags[-1]}</ETag></Contents>"
            self.wfile.write(f"<ListBucketResult>{entry}</ListBucketResult>".encode())

    with HTTPServer(("127.0.0.1", 0), Bucket) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("RUNAI_STREAMER_S3_UNSIGNED", "1")
        weights, _ = identify_weights(["s3://bucket/llama"])
        assert weights.changed_source() is None
        etags.append("b")
        assert weights.changed_source() and fingerprint("s3://bucket/llama/") != weights.fingerprint
        server.shutdown()
    assert asked[0].startswith("/bucket?") and "prefix=llama%2F" in asked[0]


def test_an_empty_adapter_is_skipped_as_vllm_skips_it(folder):
    assert identify_weights([str(folder), "--lora-modules", ""]) == identify_weights([str(folder)])
