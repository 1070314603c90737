"""The real copier, in this process, against real file servers at loopback addresses."""

import contextlib
import http.client
import itertools
import os
import shutil
import subprocess
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, snapshot_download

from kvpush_common.labels import HTTP_PORT
from kvpush_connector import contract, internal_key
from kvpush_connector.files import copier, listing
from kvpush_connector.files.copier import Peers
from kvpush_connector.files.server import MOST_COPIERS
from kvpush_connector.group.group_status import Report
from kvpush_connector.group.servers import plan_servers
from kvpush_connector.internal_key import InternalKey
from kvpush_connector.shape import Shape
from kvpush_lab import client
from kvpush_lab.model_hub import COMMIT, model_hub
from kvpush_lab.processes import free_port, wait_until

REPOSITORY, KEY, ADDRESSES = "org/model", InternalKey("k" * 32), ["127.3.0.1", "127.3.0.2"]
WEIGHTS = os.urandom(5 * 2**20)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root, port = tmp_path_factory.mktemp("peers"), free_port()
    (source := root / "source").mkdir()
    (source / "config.json").write_text("{}")
    (source / "model.safetensors").write_bytes(WEIGHTS)
    with model_hub(REPOSITORY, source, "127.0.0.1", 1e9) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        snapshot_download(REPOSITORY, endpoint=hub.url, cache_dir=root / "downloaded")
    servers = []
    for address in ADDRESSES:
        env = {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ} | {
            "HOME": str(root / "home"),
            "TMPDIR": str(root),
            "HF_HUB_CACHE": str(root / address),
            "HF_HUB_OFFLINE": "1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": address,
            contract.FILES_PORT_VARIABLE: str(port),
            contract.ADAPTERS_FOLDER_VARIABLE: str(root / "adapters"),
            internal_key.KEY_VARIABLE: KEY.text,
        }
        servers.append(subprocess.Popen([sys.executable, "-m", "kvpush_connector.files.server"], env=env))
        client.internal_keys[address] = KEY
    try:
        for address in ADDRESSES:
            wait_until(lambda at=address: client.try_json(f"http://{at}:{port}{contract.START_ROUTE}"), "a file server")
        yield SimpleNamespace(root=root, port=port, blob=hub.hash_of("model.safetensors"))
    finally:
        for address, server in zip(ADDRESSES, servers, strict=True):
            server.kill()
            server.wait()
            del client.internal_keys[address]


@pytest.fixture
def peers(fleet, tmp_path, monkeypatch):
    for address in ADDRESSES:
        shutil.rmtree(fleet.root / address, ignore_errors=True)
        shutil.copytree(fleet.root / "downloaded", fleet.root / address, symlinks=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(copier, "engines_key", lambda: KEY)
    with contextlib.closing(Peers(ADDRESSES, fleet.port, "new-pod")) as peers:
        yield peers


def copied(peers):
    """Returns the weights as the hub's own library finds them, with no hub."""
    peers.copy_weights(REPOSITORY, COMMIT)
    file = listing.repository_folder(REPOSITORY) / "snapshots" / COMMIT / "model.safetensors"
    assert not list(listing.repository_folder(REPOSITORY).rglob("*.incomplete"))
    if file.exists():
        assert snapshot_download(REPOSITORY, revision=COMMIT, local_files_only=True) == str(file.parent)
    return file.read_bytes() if file.exists() else None


def corrupt(fleet, address):
    with (fleet.root / address / "models--org--model" / "blobs" / fleet.blob).open("r+b") as file:
        file.write(b"corrupt")


def test_when_a_peer_is_lost_halfway_the_next_goes_on_from_there(peers, monkeypatch):
    pieces, starts = peers._pieces, []

    def break_off_once(address, file, start):
        starts.extend([start] * (file.size == len(WEIGHTS)))
        for number, piece in enumerate(pieces(address, file, start)):
            if number == 2 and len(starts) == 1:
                raise copier.urllib3.exceptions.ProtocolError
            yield piece

    monkeypatch.setattr(peers, "_pieces", break_off_once)
    assert copied(peers) == WEIGHTS and starts == [0, 2 * copier.PIECE_BYTES]


def test_a_peer_that_is_too_slow_counts_as_lost(peers, monkeypatch, capsys):
    clock = itertools.count(step=2 * copier.SILENT_SECONDS + 10)
    monkeypatch.setattr(copier, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert copied(peers) is None and capsys.readouterr().out.count("it is too slow") >= len(ADDRESSES)


@pytest.mark.parametrize(
    ("bad", "expected"),
    [(ADDRESSES[:1], WEIGHTS), (ADDRESSES[1:], WEIGHTS), (ADDRESSES, None)],
    ids=["one", "other", "both"],
)
def test_a_corrupt_file_never_takes_its_place(fleet, peers, bad, expected):
    for address in bad:
        corrupt(fleet, address)
    assert copied(peers) == expected


def test_a_peer_that_has_its_fill_of_copiers_sends_the_next_elsewhere(fleet, peers):
    target = f"{listing.WEIGHTS_ROUTE}?repository={REPOSITORY}&commit={COMMIT}"
    with contextlib.ExitStack() as stack:
        for address, number in itertools.product(ADDRESSES, range(MOST_COPIERS)):
            other = http.client.HTTPConnection(address, fleet.port, source_address=(f"127.3.1.{number + 1}", 0))
            stack.callback(other.close)
            for each in (target, listing.FILE_ROUTE + fleet.blob):
                other.request("GET", each, headers=KEY.headers_for(address))
                assert other.getresponse().read()
        assert copied(peers) is None
    wait_until(lambda: copied(Peers(ADDRESSES, fleet.port, "new-pod")) == WEIGHTS, "their places to be free")


def test_pods_that_share_a_volume_copy_each_file_once(fleet, peers, monkeypatch):
    pieces, asked = Peers._pieces, []
    monkeypatch.setattr(Peers, "_pieces", lambda *call: asked.append(call[2].hash) or pieces(*call))
    with ThreadPoolExecutor() as pods:
        list(pods.map(lambda pod: Peers(ADDRESSES, fleet.port, pod).copy_weights(REPOSITORY, COMMIT), "abcd"))
    assert asked.count(fleet.blob) == 1 and copied(peers) == WEIGHTS


def test_no_port_of_a_group_is_the_file_servers():
    shape = Shape.on_nodes(16, 1, 2, 8)
    pods = [Report(f"engine-{place}", "", "10.0.0.1", "") for place in range(shape.pods)]
    (server,) = plan_servers(shape, pods, 0, HTTP_PORT, contract.GROUP_PORT)
    ports = [int(flag.partition("port=")[2]) for flag in server.flags if "port=" in flag]
    assert len(ports) == 3 and contract.FILES_PORT not in ports and contract.FILES_PORT < contract.GROUP_PORT


def test_the_door_is_closed_both_ways(fleet, peers, monkeypatch):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        client.request(f"http://{ADDRESSES[0]}:{fleet.port}{listing.CACHES_ROUTE}", headers={"X-KVPush-Token": "0"})
    monkeypatch.setattr(listing, "signature", lambda *_: "what a stranger cannot make")
    assert copied(peers) is None


@pytest.mark.parametrize("fault", [None, "another key", "a file is lost"])
def test_compile_caches_come_whole_or_not_at_all(fleet, peers, tmp_path, monkeypatch, fault):
    theirs = fleet.root / "home" / ".triton" / "cache" / "entry"
    theirs.mkdir(parents=True, exist_ok=True)
    for name in ("kernel.so", "kernel.json", "kernel.lock"):
        (theirs / name).write_text(name)
        (theirs / name).chmod(0o755)
        os.utime(theirs / name, (1e9, 1e9))
    their_key = client.request_json(f"http://{ADDRESSES[0]}:{fleet.port}{listing.WEIGHTS_ROUTE}")["cache_key"]
    monkeypatch.setattr(listing, "cache_key", lambda: "another" if fault == "another key" else their_key)
    monkeypatch.setattr(listing, "cache_folders", lambda: {"triton": tmp_path / "triton"})
    if fault == "a file is lost":
        pieces = peers._pieces
        monkeypatch.setattr(
            peers, "_pieces", lambda at, file, start: () if ".json" in file.path else pieces(at, file, start)
        )
    peers.copy_caches()
    files = [each for each in (tmp_path / "triton").rglob("*") if each.is_file()]
    found = {each.name: (each.read_text(), each.stat().st_mode & 0o777, each.stat().st_mtime) for each in files}
    assert found == ({} if fault else {name: (name, 0o755, 1e9) for name in ("kernel.so", "kernel.json")})
