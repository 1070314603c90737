"""Reads the public traces' formats: Azure's CSV, Mooncake's JSON lines, and kv-cache-tester's sessions."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, NamedTuple, TypeVar

import msgspec

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.traces.requests import Span, TracedRequest
from kvpush_capacity.traces.sessions import BLOCK_TOKENS, Session, Turn

AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE_BLOCK_TOKENS = 512
Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
T = TypeVar("T")


class Line(NamedTuple):
    number: int
    text: str

    def error(self, why: str) -> CapacityError:
        return CapacityError(f"line {self.number}: {why}")

    def as_json(self, kind: type[T], what: str) -> T:
        """Skips what comes before the object, such as the pod and the time that `kubectl logs` can add."""
        try:
            return msgspec.json.decode(self.text[max(0, self.text.find("{")) :], type=kind, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.error(f"it is not {what}: {error}") from error


def seconds_at(time: datetime) -> float:
    """A time with no zone is taken as UTC, so that no local change of the clocks moves it."""
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def read_azure(lines: Sequence[Line]) -> Iterator[TracedRequest]:
    delimiter = max(",;\t", key=lines[0].text.count)

    def cells(line: Line) -> list[str]:
        try:
            return [each.strip() for each in next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error as error:
            raise line.error(str(error)) from error

    header = [each.lower() for each in cells(lines[0])]
    if missing := [name for name in AZURE_COLUMNS if header.count(name.lower()) != 1]:
        raise lines[0].error(
            f"it needs one column named {missing[0]}. A trace is a CSV file with {', '.join(AZURE_COLUMNS)},"
            " Mooncake's JSON lines, routers' log lines, or a folder or tar archive of kv-cache-tester's sessions"
        )
    places = [header.index(name.lower()) for name in AZURE_COLUMNS]
    for line in lines[1:]:
        if line.text == lines[0].text or not any(row := cells(line)):  # joined files repeat their header
            continue
        if len(row) <= max(places) or any(row[len(header) :]):
            raise line.error(f"it has {len(row)} columns, and the header has {len(header)}")
        time, prompt, answer = (row[place] for place in places)
        yield TracedRequest(_time_in(line, time), _count_in(line, prompt), _count_in(line, answer))


def _time_in(line: Line, cell: str) -> float:
    try:
        return seconds_at(datetime.fromisoformat(cell))
    except ValueError:
        raise line.error(f"{cell[:40]!r} is not a time such as 2023-11-16 18:17:03.98") from None


def _count_in(line: Line, cell: str) -> int:
    if not (digits := re.fullmatch(r"([0-9]{1,9})(\.00?)?", cell)):  # 1.000 could also be a thousand
        raise line.error(f"{cell[:40]!r} is not a number of tokens, in plain digits")
    return int(digits[1])


class _MooncakeRequest(msgspec.Struct):
    timestamp: Seconds  # in milliseconds
    input_length: Count
    output_length: Count
    hash_ids: list[Annotated[int, msgspec.Meta(ge=0)]] = []


def read_mooncake(lines: Sequence[Line]) -> Iterator[TracedRequest]:
    for line in lines:
        row = line.as_json(_MooncakeRequest, "a request in Mooncake's format")
        whole_blocks = row.hash_ids[: row.input_length // MOONCAKE_BLOCK_TOKENS]
        spans = tuple(Span(block, MOONCAKE_BLOCK_TOKENS) for block in whole_blocks)
        yield TracedRequest(row.timestamp / 1e3, row.input_length, row.output_length, spans)


class _Request(msgspec.Struct):
    hash_ids: list[int] = []  # a subagent's entry has none
    out: Count = 0
    think_time: Seconds = 0


class _SessionFile(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=BLOCK_TOKENS, le=BLOCK_TOKENS)]
    tool_tokens: Count
    system_tokens: Count
    requests: list[_Request]


def read_session(content: bytes) -> Session:
    try:
        file = msgspec.json.decode(content.decode(json.detect_encoding(content)), type=_SessionFile)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CapacityError(f"is no session in kv-cache-tester's format: {error}") from error
    turns = [Turn(each.hash_ids, each.out, each.think_time) for each in file.requests if each.hash_ids]
    return Session((file.tool_tokens + file.system_tokens) // BLOCK_TOKENS, turns)
