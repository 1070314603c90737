"""A stand-in for the Hugging Face hub, which is as slow as it is told to be, and counts the bytes that it sends."""

import hashlib
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
PIECE_BYTES = 2**18


@dataclass
class ModelHub:
    """It has one repository, with the files of a folder."""

    repository: str
    folder: Path
    bytes_per_second: float  # of each download
    url: str = ""
    sent_bytes: int = 0

    @cached_property
    def files(self) -> dict[str, dict[str, object]]:
        def entry(path: Path) -> dict[str, object]:
            content = path.read_bytes()
            in_git = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
            large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 0}
            about = {"type": "file", "path": path.name, "size": len(content), "oid": in_git}
            return about | ({"lfs": large} if path.suffix == ".safetensors" else {})

        return {path.name: entry(path) for path in sorted(self.folder.iterdir())}

    def hash_of(self, name: str) -> str:
        large = self.files[name].get("lfs")
        return str(large["oid"] if isinstance(large, dict) else self.files[name]["oid"])

    def answer(self, request: BaseHTTPRequestHandler) -> None:
        path, headers, status = unquote(urlsplit(request.path).path), {"X-Repo-Commit": COMMIT}, 200
        api, name = f"/api/models/{self.repository}", path.partition("/resolve/")[2].partition("/")[2]
        if path.startswith(f"{api}/tree/"):
            body = json.dumps(list(self.files.values())).encode()
        elif path == api or path.startswith(f"{api}/revision/"):
            siblings = [{"rfilename": each} for each in self.files]
            body = json.dumps({"id": self.repository, "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith(f"/{self.repository}/") and name in self.files:
            body, headers["ETag"] = (self.folder / name).read_bytes(), f'"{self.hash_of(name)}"'
            if part := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):  # as for a file's header
                first, last = int(part[1]), min(int(part[2] or len(body)), len(body) - 1)
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                body, status = body[first : last + 1], 206
        else:
            body, status = b"{}", 404
            headers["X-Error-Code"] = "EntryNotFound" if self.repository in path else "RepoNotFound"
        request.send_response(status)
        for header, value in (headers | {"Content-Length": str(len(body))}).items():
            request.send_header(header, value)
        request.end_headers()
        for start in range(0, len(body) * (request.command == "GET"), PIECE_BYTES):
            self.sent_bytes += (count := request.wfile.write(body[start : start + PIECE_BYTES]))
            time.sleep(count / self.bytes_per_second)


@contextmanager
def model_hub(repository: str, folder: Path, address: str, bytes_per_second: float) -> Iterator[ModelHub]:
    hub = ModelHub(repository, folder, bytes_per_second)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            with suppress(ConnectionError):
                hub.answer(self)

        def do_HEAD(self) -> None:
            self.do_GET()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer((address, 0), Handler) as server:
        hub.url = f"http://{address}:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
