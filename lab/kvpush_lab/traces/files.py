"""Reads public traces: Azure's CSV, Mooncake's JSON lines, and kv-cache-tester's sessions."""

import csv
import json
import lzma
import math
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from kvpush_lab.errors import LabError
from kvpush_lab.traces.requests import Span, Trace, TracedRequest
from kvpush_lab.traces.sessions import BLOCK_TOKENS, Session, Turn
from kvpush_lab.traces.synthetic import Workload, synthetic_sessions, synthetic_trace

MOONCAKE_BLOCK_TOKENS = 512
Count = Annotated[int, msgspec.Meta(ge=0)]


def some_requests(path: Path | None, otherwise: Workload, skip: int, count: int) -> Trace:
    """Returns a part of a file's trace. With no file, it is a part of a synthetic one."""
    whole = read_trace(path) if path else synthetic_trace(otherwise, skip + count)
    if len(whole) < skip + count:
        raise LabError(f"{path} has {len(whole)} requests, and {skip + count} are needed")
    return whole[skip : skip + count]


def some_sessions(path: Path | None, count: int, most_turns: int, most_tokens: int, skip: int = 0) -> list[Session]:
    """Likewise for sessions. Each ends before its first turn of more than `most_tokens`, so some are left out."""

    def cut(session: Session) -> Session:
        fits = [BLOCK_TOKENS * len(turn.blocks) + turn.answer_tokens < most_tokens for turn in session.turns]
        return replace(session, turns=session.turns[: min(most_turns, [*fits, False].index(False))])

    whole = read_sessions(path) if path else synthetic_sessions(skip + 4 * count)
    sessions = list(islice((each for each in map(cut, islice(whole, skip, None)) if each.turns), count))
    if len(sessions) < count:
        raise LabError(f"{path} has {len(sessions)} sessions that fit {most_tokens:,} tokens, and {count} are needed")
    return sessions


def read_trace(path: Path) -> Trace:
    """Reads Azure's CSV, or Mooncake's JSON lines from a file whose name ends in .jsonl. Times start at 0."""
    read: Callable[[list[str]], Iterator[TracedRequest]] = _mooncake if path.suffix == ".jsonl" else _azure
    trace = Trace()
    try:
        for request in read(path.read_text(encoding="utf-8-sig").splitlines()):
            if min(request.prompt_tokens, request.answer_tokens) < 0 or not math.isfinite(request.at):
                raise ValueError("a length is negative, or its time is no number")
            trace.append(request)
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise LabError(
            f"{path} is no trace in Azure's or Mooncake's format: request {len(trace) + 1}: {why}"
        ) from error
    if not trace:
        raise LabError(f"{path} has no requests")
    first = min(request.at for request in trace)
    return sorted((replace(request, at=request.at - first) for request in trace), key=lambda request: request.at)


def _azure(lines: list[str]) -> Iterator[TracedRequest]:
    for row in csv.DictReader(lines):
        at = datetime.fromisoformat(row["TIMESTAMP"]).timestamp()
        yield TracedRequest(at, int(row["ContextTokens"]), int(row["GeneratedTokens"]))


def _mooncake(lines: list[str]) -> Iterator[TracedRequest]:
    for row in map(json.loads, filter(str.strip, lines)):
        prompt_tokens = int(row["input_length"])
        whole_blocks = row["hash_ids"][: prompt_tokens // MOONCAKE_BLOCK_TOKENS]
        spans = tuple(Span(int(block), MOONCAKE_BLOCK_TOKENS) for block in whole_blocks)
        yield TracedRequest(row["timestamp"] / 1e3, prompt_tokens, int(row["output_length"]), spans)


class _Request(msgspec.Struct):
    hash_ids: list[int] = []  # a subagent's entry has none
    out: Count = 0
    think_time: Annotated[float, msgspec.Meta(ge=0)] = 0


class _SessionFile(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=BLOCK_TOKENS, le=BLOCK_TOKENS)]
    tool_tokens: Count
    system_tokens: Count
    requests: list[_Request]


def read_sessions(path: Path) -> Iterator[Session]:
    """Reads a folder or a tar archive with a JSON file for each session, in the order of their names."""
    for name, content in _json_files(path):
        try:
            file = msgspec.json.decode(content.decode("utf-8-sig"), type=_SessionFile)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise LabError(f"{name} in {path} is no session in kv-cache-tester's format: {error}") from error
        turns = [Turn(each.hash_ids, each.out, each.think_time) for each in file.requests if each.hash_ids]
        yield Session((file.tool_tokens + file.system_tokens) // BLOCK_TOKENS, turns)


def _json_files(path: Path) -> list[tuple[str, bytes]]:
    try:
        if path.is_dir():
            return [(each.name, each.read_bytes()) for each in sorted(path.glob("[!.]*.json"))]
        with tarfile.open(path) as archive:
            members = (each for each in archive if Path(each.name).match("[!.]*.json"))
            return sorted((each.name, file.read()) for each in members if (file := archive.extractfile(each)))
    except OSError as error:
        raise LabError(f"cannot read {path}: {error.strerror or error}") from error
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise LabError(f"{path} is neither a folder nor a whole tar archive") from error
