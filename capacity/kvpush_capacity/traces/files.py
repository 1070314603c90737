"""Opens a trace file, as people save them, and reads it in whichever format it has."""

import gzip
import io
import json
import lzma
import re
import sys
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.traces.public import Line, read_azure, read_mooncake, read_session
from kvpush_capacity.traces.requests import Trace, by_session
from kvpush_capacity.traces.router_log import read_router_log
from kvpush_capacity.traces.sessions import Session

STANDARD_INPUT = Path("-")
GZIP_START = b"\x1f\x8b"
KUBECTL_NOTICE = "Defaulted container "  # on its standard error, which people often save too


def has_sessions(path: Path) -> bool:
    return path.is_dir() or not {".tar", ".tgz", ".txz"}.isdisjoint(path.suffixes)


def read_trace(path: Path) -> Trace:
    """Reads Azure's CSV, Mooncake's JSON lines or routers' log lines. It is in the order of time, which starts at 0."""
    name = "standard input" if path == STANDARD_INPUT else path
    try:
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
        trace = _read_lines(_lines(gzip.decompress(data) if data.startswith(GZIP_START) else data))
    except (OSError, EOFError, zlib.error) as error:
        raise CapacityError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    except CapacityError as error:
        raise CapacityError(f"{name}, {error}") from error
    if not trace:
        raise CapacityError(f"{name} has no requests")
    sessions = sorted(by_session(trace), key=lambda turns: turns[0][1].at)
    first = sessions[0][0][1].at
    return [replace(each, at=round(each.at - first, 6)) for turns in sessions for _, each in turns]


def _lines(data: bytes) -> list[Line]:
    """Leaves out the blank ones. Files that were joined have a byte-order mark in the middle."""
    text = io.StringIO(data.decode(json.detect_encoding(data), errors="replace"), newline=None)
    lines = (Line(number, line.lstrip("\ufeff").strip()) for number, line in enumerate(text, 1))
    return [line for line in lines if line.text and not line.text.startswith(KUBECTL_NOTICE)]


def _read_lines(lines: list[Line]) -> Trace:
    if not lines:
        return []
    if any(re.search(r'"message\\?"', each.text) for each in lines[:20]):
        return read_router_log(lines)
    return list(read_mooncake(lines) if "{" in lines[0].text else read_azure(lines))


def read_sessions(path: Path) -> Iterator[Session]:
    """Reads a folder or a tar archive with a JSON file for each session, in the order of their names."""
    for name, content in _json_files(path):
        try:
            yield read_session(content)
        except CapacityError as error:
            raise CapacityError(f"{name} in {path} {error}") from error


def _json_files(path: Path) -> list[tuple[str, bytes]]:
    try:
        if path.is_dir():
            return [(each.name, each.read_bytes()) for each in sorted(path.glob("[!.]*.json"))]
        with tarfile.open(path) as archive:
            members = (each for each in archive if Path(each.name).match("[!.]*.json"))
            return sorted((each.name, file.read()) for each in members if (file := archive.extractfile(each)))
    except OSError as error:
        raise CapacityError(f"cannot read {path}: {error.strerror or error}") from error
    except (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError) as error:
        raise CapacityError(f"{path} is neither a folder nor a whole tar archive") from error
