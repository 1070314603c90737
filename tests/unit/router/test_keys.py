"""Keys in files, as the kubelet and as people write them."""

import asyncio
import json

import msgspec
import pytest

from kvpush_connector.cache_report import CacheReport
from kvpush_connector.internal_key import InternalKey
from kvpush_connector.transfer_params import TransferParams
from kvpush_router.codecs.completions import CompletionsCodec
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.parsing import parse_body
from kvpush_router.http import key_files
from kvpush_router.http.key_files import read_keys
from kvpush_router.settings import Settings
from kvpush_router.telemetry.metrics import MOST_TENANT_LABELS, Metrics, Result
from tests.support.scripted_engines import status


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(key_files, "POLL_SECONDS", 0.01)


def key(text):
    return {"Authorization": f"Bearer {text}"}


async def until_status(rig, text, wanted):
    async with asyncio.timeout(10):
        while (await rig.ask(headers=key(text))).status != wanted:
            pass


@pytest.mark.parametrize("setting", ["api_key_file", "tenant_keys_folder"])
async def test_keys_overlap_then_the_old_one_ends_and_an_empty_or_lost_file_opens_nothing(rig, tmp_path, setting):
    (file := tmp_path / "search").write_text("old\n")
    await rig.start(**{setting: file if setting == "api_key_file" else tmp_path})
    file.write_text("old\nnew\n")
    await until_status(rig, "new", 200)
    assert (await rig.ask(headers=key("old"))).status == 200
    file.write_text("new")
    await until_status(rig, "old", 401)
    for spoil in (lambda: file.write_text(" \n\n"), file.unlink):
        file.write_text("new")
        await until_status(rig, "new", 200)
        spoil()
        await until_status(rig, "new", 401)
        assert [(await rig.ask(headers=each)).status for each in ({}, key(""), {"X-Api-Key": " "})] == [401] * 3
        ready = await rig.http.get("/ready")
        assert ready.status == 503 and "no API key" in await ready.text()


def test_files_are_read_as_editors_save_them_and_what_is_wrong_is_named_without_a_key(tmp_path):
    files = {
        "windows": b"\xef\xbb\xbfsecret-1\r\n\r\n  secret-2 \r\n",
        "utf-16": "secret-3".encode("utf-16"),
        "twin-a": b"secret-4",
        "twin-b": b"secret-4\nsecret-5",
        "commented": b"#secret-7\n# the search team\nsecret-8 # new",
        "bad name": b"secret-6",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "..data").mkdir()
    keyring, problems = read_keys(Settings(tenant_keys_folder=tmp_path, tenant_weights={"typo": 2}))
    assert keyring.tenants == {"windows", "twin-b"}
    assert len(problems) == 5 and "secret-" not in str(problems)
    for named in ("utf-16", "twin-a and twin-b", "bad name", "typo", "commented"):
        assert any(named in problem for problem in problems)


async def test_a_tenant_is_counted_and_gives_engines_neither_its_key_nor_a_priority(rig, tmp_path):
    (tmp_path / "search").write_text("s\nmoved")
    await rig.start(tenant_keys_folder=tmp_path, api_key="shared")
    rig.decode[0].usage = {"prompt_tokens": 30, "completion_tokens": 7}
    for text in ("s", "moved", "shared"):
        await rig.ask(headers=key(text) | {"X-Vllm-Priority": "-9"}, priority=-9)
    await rig.until(lambda: rig.metric("tenant_requests_total", result="good") == 3)
    assert rig.metric("tenant_tokens_total", tenant="search", kind="prompt") == 60
    assert rig.metric("tenant_tokens_total", tenant="default", kind="completion") == 7
    for seen in rig.prefill[0].seen + rig.decode[0].seen:
        assert "priority" not in seen.body and not {"Authorization", "X-Vllm-Priority"} & set(seen.headers)


@pytest.mark.parametrize("padding", [0, 2**20], ids=["parsed here", "parsed in the other process"])
async def test_with_isolation_no_salt_that_a_client_gives_reaches_another_tenants_cache(rig, tmp_path, padding):
    for name in "ab":
        (tmp_path / name).write_text(name)
    await rig.start(tenant_keys_folder=tmp_path)

    async def salt_of(tenant, **body):
        await rig.ask(headers=key(tenant), user="x" * padding, **body)
        (salt,) = {json.dumps(each.seen[-1].body["cache_salt"]) for each in (*rig.prefill, *rig.decode)}
        return json.loads(salt)

    first = await salt_of("a")
    assert await salt_of("a", cache_salt=None) == first
    others = [await salt_of("a", cache_salt="own"), await salt_of("b"), await salt_of("b", cache_salt=first)]
    assert len({first, *others}) == 4


async def test_a_tenants_anchors_cannot_be_worked_out_without_the_internal_key(rig, tmp_path):
    (tmp_path / "a").write_text("a")
    identity = {"cache": CacheReport(), "keeps_journals": True}
    await rig.start(0, 1, identity=identity, tenant_keys_folder=tmp_path, internal_key=InternalKey("k" * 32))
    rig.decode[0].script = status(200)
    await rig.ask(headers=key("a"), prompt="secret " * 200)
    sent = rig.decode[0].seen[0]
    guessed = parse_body(CompletionsCodec(), sent.raw, Envelope())[0].facts.prefix.anchors().hashes
    anchors = msgspec.convert(sent.transfer, TransferParams).anchors.hashes
    assert len(anchors) == len(guessed) and not {each >> 32 for each in anchors} & {each >> 32 for each in guessed}


def test_tenants_labels_are_bounded_and_go_with_their_keys():
    metrics = Metrics()

    def labels():
        return {s.labels.get("tenant") for family in metrics.registry.collect() for s in family.samples} - {None}

    for number in range(2 * MOST_TENANT_LABELS):
        metrics.count_generation(f"team-{number}", Result.GOOD, 1, 1)
    assert len(labels()) == MOST_TENANT_LABELS + 1
    metrics.show_tenants({"team-0"}, {})
    assert labels() == {"team-0", "(other)"}


@pytest.mark.parametrize(("line", "is_a_key"), [("# revoked", False), ("#old-key", False), ("two words", True)])
def test_a_lone_line_is_the_shared_key_unless_it_is_a_comment(tmp_path, line, is_a_key):
    (file := tmp_path / "key").write_text(line)
    assert bool(read_keys(Settings(api_key_file=file))[0].tenants) is is_a_key
