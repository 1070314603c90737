"""Adapters that come and go on running engines. Decode has two ranks, where an error in one can upset the others."""

import json
import urllib.error
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from kvpush_connector import contract
from kvpush_connector.adapter_report import ADAPTER_HEADER, WantedAdapter
from kvpush_connector.contract import Role
from kvpush_lab import client, paths
from kvpush_lab.engines import ADAPTER, Model
from kvpush_lab.processes import free_port, wait_until
from tests.support.logprobs import are_equal, ask, ask_unsplit, tiny_prompt


@pytest.fixture(scope="module")
def fleet(stack):
    """The engines also have the first adapter from their start, under another name."""
    (folder := stack.folder / "adapters").mkdir()
    wanted, engines = stack.folder / "wanted", []
    for role, ranks in zip(Role, (1, 2), strict=True):
        stack.engine_variables = {
            contract.PEERS_VARIABLE: "127.0.0.1",
            contract.FILES_PORT_VARIABLE: str(free_port()),
            contract.ADAPTERS_FILE_VARIABLE: str(wanted),
            contract.ADAPTERS_FOLDER_VARIABLE: str(folder),
        }
        engines.append(stack.start_engine(role, Model.LORA, flags=[f"--tensor-parallel-size={ranks}"]))
    stack.wait_for_engines()
    router = stack.start_router("--min-remote-prefill-tokens=0")

    def hold(**folders):
        """Returns what decode then says of each."""
        listed = [WantedAdapter(name, each, str(paths.TINY_MODELS / each)) for name, each in folders.items()]
        (draft := wanted.with_suffix(".new")).write_bytes(msgspec.json.encode(listed))
        draft.replace(wanted)

        def said(engine):
            own = client.request_json(engine.url + contract.IDENTITY_ROUTE)["adapters"]
            found = {it["name"]: it for it in own if not it.get("is_retired") and it.keys() & {"version", "problem"}}
            return [found] if {name: each["origin"] for name, each in found.items()} == folders else None

        return [wait_until(lambda it=engine: said(it), "the adapters") for engine in engines][-1][0]

    return SimpleNamespace(hold=hold, url=router.url, decode=engines[-1].url, launcher=engines[-1].daemon.pid)


def listed(url):
    return {each["id"] for each in client.request_json(f"{url}/v1/models")["data"]} - {Model.LORA.served_name, ADAPTER}


def test_an_adapter_is_added_replaced_and_removed_and_new_weights_never_meet_old_kv(fleet):
    prompt = tiny_prompt(200)
    first = fleet.hold(sql="adapter")["sql"]["version"]
    old = ask(fleet.url, prompt, model="sql")
    assert are_equal(old, ask_unsplit(fleet.decode, prompt, model=ADAPTER)) and listed(fleet.url) == {"sql"}

    fleet.hold(sql="adapter-retrained")
    expected = ask_unsplit(fleet.decode, prompt, model="sql")
    assert not are_equal(expected, old)

    def is_new():
        answer = ask(fleet.url, prompt, model="sql")
        assert are_equal(answer, old) or are_equal(answer, expected)
        return are_equal(answer, expected) and answer.served == "split"

    wait_until(is_new, "the router to see the new version")

    fleet.hold()
    body = {"model": "sql", "prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
    with client.request(f"{fleet.decode}/v1/completions", body, headers={ADAPTER_HEADER: first}) as response:
        assert json.load(response)["choices"][0]["text"].split() == old.words  # as a stream that began with it would
    with pytest.raises(urllib.error.HTTPError, match="404"):
        client.request(f"{fleet.decode}/v1/completions", body)
    assert not listed(fleet.url)


def test_a_bad_adapter_harms_no_other_and_no_earlier_version_of_itself(fleet):
    prompt = tiny_prompt(200)
    fleet.hold(sql="adapter")
    expected = ask_unsplit(fleet.decode, prompt, model=ADAPTER)
    bad = {"sql": "adapter-of-another-model", "absent": "no-such-folder", "empty": "dense"}
    bad |= dict.fromkeys((Model.LORA.served_name, ADAPTER), "adapter-retrained")  # whose names are taken
    said = fleet.hold(**bad, good="adapter")
    assert {name for name, each in said.items() if "problem" in each} == bad.keys()
    assert listed(fleet.url) == {"sql", "good"}
    assert all(are_equal(ask(fleet.url, prompt, model=name), expected) for name in ("sql", "good", ADAPTER))


@pytest.mark.qualify
def test_adapters_still_change_after_the_file_server_is_killed(fleet):
    fleet.hold(sql="adapter")
    children = psutil.Process(fleet.launcher).children(recursive=True)
    _, server = (each for each in children if "kvpush_connector.files.server" in each.cmdline())  # after its keeper
    server.kill()
    assert "version" in fleet.hold(other="adapter-retrained")["other"]
