"""Request traces: when each request came, how long it and its answer were, and which prefixes it shared."""

import csv
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from pathlib import Path

from kvpush_lab.errors import LabError

BLOCK_TOKENS = 512  # of Mooncake's `hash_ids`
MOST_TOKENS, MOST_ANSWER_TOKENS = 4000, 500  # that `fitted` leaves a request, prompt and answer together


@dataclass(frozen=True, slots=True)
class TracedRequest:
    at: float
    prompt_tokens: int
    answer_tokens: int
    blocks: tuple[int, ...] = ()  # prompts that start with the same numbers start with the same tokens
    tenant: str = ""


Trace = list[TracedRequest]


class Workload(StrEnum):
    CHAT = "chat"
    CODE = "code"


# The median and the spread of the logarithm, for prompts and for answers, and the gaps' coefficient of variation.
# They are chosen by eye, to give about the mean lengths of Azure's LLM inference traces of 2023 (CC BY 4.0).
SHAPES = {Workload.CHAT: ((1000, 0.75), (160, 0.85), 1.0), Workload.CODE: ((1500, 1.0), (14, 1.0), 2.0)}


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
        blocks = tuple(map(int, row["hash_ids"]))
        yield TracedRequest(row["timestamp"] / 1e3, int(row["input_length"]), int(row["output_length"]), blocks)


def synthetic_trace(workload: Workload, count: int, seed: int = 1) -> Trace:
    """Makes one of about a request a second."""
    chance, (prompts, answers, burstiness), at, trace = random.Random(seed), SHAPES[workload], 0.0, Trace()
    for _ in range(count):
        prompt, answer = (round(chance.lognormvariate(math.log(mid), spread)) for mid, spread in (prompts, answers))
        trace.append(TracedRequest(at, prompt, answer))
        at += chance.gammavariate(1 / burstiness**2, burstiness**2)
    return trace


def some_requests(path: Path | None, otherwise: Workload, skip: int, count: int) -> Trace:
    """Returns a part of a file's trace. With no file, it is a part of a synthetic one."""
    whole = read_trace(path) if path else synthetic_trace(otherwise, skip + count)
    if len(whole) < skip + count:
        raise LabError(f"{path} has {len(whole)} requests, and {skip + count} are needed")
    return whole[skip : skip + count]


def fitted(trace: Sequence[TracedRequest], per_second: float) -> Trace:
    """Stretches a trace to that mean rate, keeping its bursts, and cuts its requests to what a paced engine takes."""
    start, span = trace[0].at, trace[-1].at - trace[0].at
    stretch = (len(trace) - 1) / per_second / span if span else 0

    def fit(request: TracedRequest) -> TracedRequest:
        answer = max(1, min(request.answer_tokens, MOST_ANSWER_TOKENS))
        prompt = max(1, min(request.prompt_tokens, MOST_TOKENS - answer))
        return TracedRequest((request.at - start) * stretch, prompt, answer, request.blocks[: prompt // BLOCK_TOKENS])

    return list(map(fit, trace))


def in_turn(*traces: Trace) -> Trace:
    """Joins traces, each starting one mean gap after the last has ended."""
    joined, start = Trace(), 0.0
    for trace in traces:
        joined += [replace(request, at=start + request.at) for request in trace]
        start += trace[-1].at * len(trace) / max(1, len(trace) - 1)
    return joined
