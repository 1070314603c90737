"""Copies the weights and the compile caches from peers, before vLLM starts.

A file takes its place only once its hash is right. Whatever is missing afterwards, vLLM downloads or compiles as usual.
"""

import contextlib
import os
import random
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import urllib3

from kvpush_connector import contract
from kvpush_connector.files import listing
from kvpush_connector.files.listing import File, Offer
from kvpush_connector.internal_key import engines_key, is_same
from kvpush_connector.start_stage import WeightsProgress

MOST_ASKED, COPIERS, ROUNDS = 32, 8, 3
CONNECT_SECONDS, SILENT_SECONDS, HASHING_SECONDS = 2, 15, 120
LEAST_BYTES_PER_SECOND = 2**20  # of one file. A peer that is slower counts as lost
PIECE_BYTES, MOST_OFFER_BYTES = 2**20, 2**26


class Peers:
    def __init__(self, hosts: Sequence[str], port: int, pod: str) -> None:
        """`hosts` are names that resolve to the ready pods. `pod` keeps drafts apart on a volume that pods share."""
        self._hosts, self._port, self._pod = hosts, port, pod
        self._lost: set[str] = set()
        self._pools: dict[str, urllib3.HTTPConnectionPool] = {}

    def close(self) -> None:
        """A peer counts this pod among its few copiers for as long as a connection is open."""
        for each in self._pools.values():
            each.close()

    def copy_weights(self, repository: str, commit: str) -> None:
        """Each round asks anew who is there, since the only peer may be lost and another have become ready."""
        folder, began, copied = listing.repository_folder(repository), time.monotonic(), 0
        snapshot, query = folder / "snapshots" / commit, urlencode({"repository": repository, "commit": commit})
        for _ in range(ROUNDS):
            holders: dict[File, list[str]] = {}
            for address, offer in self._offers(f"{listing.WEIGHTS_ROUTE}?{query}").items():
                for file in (each for each in offer.files if not (snapshot / each.path).exists()):
                    holders.setdefault(file, []).append(address)
            arrived = self._copy_blobs(holders, folder / "blobs")
            for file in arrived:
                (link := snapshot / file.path).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    link.symlink_to(os.path.relpath(folder / "blobs" / file.hash, link.parent))
            copied += sum(each.size for each in arrived)
            if len(arrived) == len(holders):
                break
        if copied:
            _say(f"took {copied:,} bytes of weights from peers, in {time.monotonic() - began:.1f} s")

    def copy_caches(self) -> None:
        """They come whole from one peer, or not at all, since an entry that lacks a file can fail the start."""
        offers, own = self._offers(listing.WEIGHTS_ROUTE), listing.own_kind()
        alike = [address for address, offer in offers.items() if offer.cache_key == listing.cache_key()]
        alike.sort(key=lambda address: [a != b for a, b in zip(own, offers[address].kind, strict=False)])
        for address in alike[:ROUNDS]:
            if (offer := self._ask(address, listing.CACHES_ROUTE, HASHING_SECONDS)) and self._take_all(offer, address):
                return

    def _copy_blobs(self, holders: Mapping[File, list[str]], blobs: Path) -> list[File]:
        """Returns the files whose blobs are there now. It takes the hub's own locks, since pods may share a volume."""
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]  # it reads HF_HOME now

        (locks := blobs.parents[1] / ".locks" / blobs.parent.name).mkdir(parents=True, exist_ok=True)
        by_hash = {file.hash: file for file in holders if not (blobs / file.hash).exists()}
        progress = WeightsProgress(sum(each.size for each in by_hash.values()))

        def copy(file: File) -> None:
            draft = blobs / f"{file.hash}.peer.incomplete"
            with WeakFileLock(locks / f"{file.hash}.lock"):
                try:
                    if (blobs / file.hash).exists():
                        progress.add(file.size)
                    elif self._fetch(file, holders[file], draft, progress.add):
                        draft.replace(blobs / file.hash)
                finally:
                    draft.unlink(missing_ok=True)

        with ThreadPoolExecutor(COPIERS) as copiers:
            list(copiers.map(copy, random.sample(list(by_hash.values()), len(by_hash))))
        return [file for file in holders if (blobs / file.hash).exists()]

    def _take_all(self, offer: Offer, address: str) -> bool:
        folders, places = listing.cache_folders(), dict[File, tuple[Path, Path]]()
        drafts = {name: folder / f".kvpush-{self._pod}" for name, folder in folders.items()}
        for file in offer.files:
            name, _, path = file.path.partition("/")
            if name in folders and not (folders[name] / path).exists():
                places[file] = drafts[name] / path, folders[name] / path
        try:
            with ThreadPoolExecutor(COPIERS) as copiers:
                if not all(list(copiers.map(lambda file: self._fetch(file, [address], places[file][0]), places))):
                    return False
            for file, (draft, target) in places.items():
                draft.chmod(file.mode)
                os.utime(draft, ns=(file.modified_ns, file.modified_ns))
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(target)
        finally:
            for each in drafts.values():
                shutil.rmtree(each, ignore_errors=True)
        if places:
            _say(f"took {len(places):,} files of compile caches from {address}")
        return True

    def _fetch(
        self, file: File, holders: list[str], draft: Path, count: Callable[[int], None] = lambda _: None
    ) -> bool:
        """If a peer is lost halfway, the next goes on from there."""
        draft.parent.mkdir(parents=True, exist_ok=True)
        digest, turns = listing.new_digest(file), list(holders)
        with draft.open("wb") as output:
            for address in (each for each in turns if each not in self._lost):
                start = output.tell()
                try:
                    for piece in self._pieces(address, file, start):
                        digest.update(piece)
                        count(output.write(piece))
                except urllib3.exceptions.HTTPError as error:
                    _say(f"lost peer {address} at byte {output.tell():,} of {file.path!r}: {error}")
                    self._lost.add(address)
                    continue
                if digest.hexdigest() == file.hash:
                    return True
                _say(f"dropped {file.path!r} from peer {address}, because its hash is wrong")
                count(-output.tell())
                output.truncate(output.seek(0))
                digest = listing.new_digest(file)
                turns += [address] if start else []  # the wrong part may have been the lost peer's
        return False

    def _pieces(self, address: str, file: File, start: int) -> Iterator[bytes]:
        if start >= file.size:
            return
        headers, due = {"Range": f"bytes={start}-{file.size - 1}"}, time.monotonic() + 2 * SILENT_SECONDS
        with self._get(address, listing.FILE_ROUTE + file.hash, SILENT_SECONDS, headers) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                raise urllib3.exceptions.HTTPError(f"it answered {response.status}")
            while start < file.size and (piece := response.read(PIECE_BYTES)):
                start, due = start + len(piece), due + len(piece) / LEAST_BYTES_PER_SECOND
                yield piece
                if time.monotonic() > due:
                    raise urllib3.exceptions.HTTPError("it is too slow")

    def percents(self) -> list[int | None]:
        """Says how much of the weights each has. It is for hosts that are the pods of one engine."""
        found = []
        for address in (each for host in self._hosts for each in _addresses_of(host)):
            with (
                contextlib.suppress(urllib3.exceptions.HTTPError, msgspec.DecodeError),
                self._get(address, contract.START_ROUTE, CONNECT_SECONDS, {}) as response,
            ):
                found.append(msgspec.json.decode(response.read(PIECE_BYTES), type=contract.Start).percent)
        return found

    def _offers(self, target: str) -> dict[str, Offer]:
        """They are in a random order. A pod keeps to the first peer that serves it, and so spares the others."""
        addresses = [each for host in self._hosts for each in _addresses_of(host) if each not in self._lost]
        asked = random.sample(addresses, min(MOST_ASKED, len(addresses)))
        with ThreadPoolExecutor(MOST_ASKED) as askers:
            offers = list(askers.map(lambda address: self._ask(address, target, SILENT_SECONDS), asked))
        self._lost.update(address for address, offer in zip(asked, offers, strict=True) if not offer)
        return {address: offer for address, offer in zip(asked, offers, strict=True) if offer}

    def _ask(self, address: str, target: str, seconds: float) -> Offer | None:
        with contextlib.suppress(urllib3.exceptions.HTTPError, msgspec.DecodeError):
            with self._get(address, target, seconds, {}) as response:
                body, signed = response.read(MOST_OFFER_BYTES), response.headers.get(listing.SIGNATURE_HEADER, "")
            if is_same(signed, listing.signature(engines_key(), target, body)):
                return msgspec.json.decode(body, type=Offer)
        return None

    def _get(self, address: str, target: str, seconds: float, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
        if (pool := self._pools.get(address)) is None:  # only one thread makes the first call to a peer
            pool = self._pools[address] = urllib3.HTTPConnectionPool(address, self._port, maxsize=COPIERS)
        headers = headers | (key.headers_for(address) if (key := engines_key()) else {})
        timeout = urllib3.Timeout(connect=CONNECT_SECONDS, read=seconds)
        return pool.request("GET", target, headers=headers, timeout=timeout, retries=False, preload_content=False)


def copy_from_peers(pod: str, download: tuple[str, str] | None) -> None:
    """`download` has the model's repository and commit, if it is on the hub."""
    peers = Peers(os.environ[contract.PEERS_VARIABLE].split(","), contract.files_port(), pod)
    for copy in (*([lambda: peers.copy_weights(*download)] if download else []), peers.copy_caches):
        try:
            copy()
        except OSError as error:  # such as a volume that is full, or read-only
            _say(f"could not take files from peers: {error}")
    peers.close()


def _addresses_of(host: str) -> list[str]:
    """A headless Service that has no ready pod does not resolve."""
    try:
        return list({str(each[4][0]) for each in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)})
    except socket.gaierror:
        return []


def _say(what: str) -> None:
    print(f"kvpush: {what}", flush=True)
