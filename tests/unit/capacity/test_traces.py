import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.traces.files import read_trace
from kvpush_capacity.traces.requests import Span, TracedRequest
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import Workload
from kvpush_capacity.traces.text import messages_for, prompt_for
from kvpush_lab.errors import LabError
from kvpush_lab.goodput import summarise
from kvpush_lab.traces.cuts import fitted, in_turn, some_requests, some_sessions

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = [HEADER, "2023-11-16 18:17:04.5000000,30,8", "2023-11-16 18:17:03.0000000,4808,10"]


CLEAN = "\n".join(AZURE)
SAVED = {
    "clean": CLEAN.encode(),
    "windows": "\r\n".join([*AZURE, "", ""]).encode("utf-8-sig"),
    "old mac": "\r".join(AZURE).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank lines": "\n".join(["", HEADER, " ", AZURE[1], ",,", AZURE[2]]).encode(),
    "other columns": "\n".join('"{2}", {0},note,{1}'.format(*each.lower().split(",")) for each in AZURE).encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "joined": b"".join(f"{HEADER}\n{each}\n".encode("utf-8-sig") for each in AZURE[1:]),
    "zones": CLEAN.replace("18:17:04.5000000,30", "19:17:04.5+01:00,30.0").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_azures_format_is_read_in_order_of_time_however_it_was_saved(tmp_path, how):
    (path := tmp_path / "trace").write_bytes(SAVED[how])
    assert read_trace(path) == [TracedRequest(0, 4808, 10), TracedRequest(1.5, 30, 8)]


def test_mooncakes_shared_blocks_become_shared_text(tmp_path):
    rows = [{"timestamp": 500 * n, "input_length": 1400, "output_length": 9, "hash_ids": [0, n + 1, 9]} for n in (0, 1)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = (prompt_for(each, n).split() for n, each in enumerate(fitted(read_trace(path), 1)))
    assert first[:512] == second[:512] and first[512:520] != second[512:520] and len(first) == 1400 - 30


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "time,tokens\n1,2", "line 1: it needs one column named TIMESTAMP"),
        ("a.csv", "\n".join([*AZURE, "", "2023-11-16 18:17:05,x,1"]), "line 5: 'x' is not a number"),
        ("a.csv", f"{HEADER}\n2023-11-16 18:17:05,-1,1", "line 2: '-1' is not a number"),
        ("a.csv", f"{HEADER}\n2023-11-16 18:17:05,1.000,1", "line 2: '1.000' is not a number"),
        ("a.csv", f"{HEADER}\n2023-11-16 18:17:05,1,000,1", "line 2: it has 4 columns"),
        ("a.csv", f"{HEADER}\n01/02/2023 18:17,1,1", "line 2: '01/02/2023 18:17' is not a time"),
        ("a.csv", f"{HEADER}\n2023-11-16 18:17:05", "line 2: it has 1 columns"),
        ("a.csv", HEADER, "has no requests"),
        ("a.csv", "\n".join(AZURE), "has 2 requests, and 5 are needed"),
        ("a.jsonl", '\n{"timestamp": 1}', "line 2: .* missing required field `input_length`"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises((CapacityError, LabError), match=cause):
        some_requests(tmp_path / name, Workload.CHAT, 0, 5)


def test_a_trace_keeps_its_bursts_when_it_is_stretched_cut_and_joined():
    trace = fitted([TracedRequest(at, 9000, 900) for at in (10, 11, 14)], per_second=1)
    assert [each.at for each in in_turn(trace, trace)] == [0, 0.5, 2, 3, 3.5, 5]
    assert (trace[0].prompt_tokens, trace[0].answer_tokens) == (3500, 500)


def test_goodput_counts_only_requests_that_meet_both_objectives():
    served = [Served(1, 0.03, "split"), Served(3, 0.03, "split"), Served(1, 0.05, "split"), Served()]
    summary = summarise(served, 2, Objectives())
    assert (summary.met, summary.goodput, summary.failed) == (0.25, 0.5, 1)


def session_file(*prompts, system_tokens=128):
    turns = [{"type": "n", "out": 70, "think_time": 9000 * n, "hash_ids": ids} for n, ids in enumerate(prompts)]
    requests = [*turns, {"type": "subagent", "requests": []}]
    return json.dumps({"block_size": 64, "tool_tokens": 64, "system_tokens": system_tokens, "requests": requests})


def common_words(one, other):
    words = (" ".join(message["content"] for message in messages_for(each, 0)).split() for each in (one, other))
    return len(os.path.commonprefix(list(words)))  # noqa: RUF071


@pytest.mark.parametrize("is_archive", [False, True])
def test_sessions_share_the_system_prompt_and_each_turn_what_its_blocks_share(tmp_path, is_archive):
    (folder := tmp_path / "sessions").mkdir()
    edited = [1, 2, 3, 4, 5, 6, 7, 8, 9, 20, 21, 22]
    (folder / "a.json").write_text(session_file([1, 2, 3, 4, 5], list(range(1, 12)), edited), "utf-8-sig")
    (folder / "b.json").write_text(session_file([1, 2, 3, 4, 5, 6], system_tokens=192))
    path = Path(shutil.make_archive(folder, "xztar", folder)) if is_archive else folder
    first, second, third, other = trace_of(some_sessions(path, 2, 9, 10**6), 1)
    assert [each.pause for each in (first, second, third, other)] == [None, 300, 300, None]
    assert [message["role"] for message in messages_for(second, 1)] == ["system", "user", "assistant", "user"]
    assert messages_for(second, 1)[:2] == messages_for(first, 0)
    blocks = [common_words(*pair) / 64 for pair in ((first, other), (first, second), (second, third))]
    assert blocks == pytest.approx([3, 5, 9], abs=0.4)  # less the chat template's tokens


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "a.json in .* is no session"),
        ('{"requests": []}', "missing required field `block_size`"),
        (session_file(list(range(99))), "has 0 sessions that fit 1,000 tokens, and 1 are needed"),
    ],
)
def test_a_bad_session_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises((CapacityError, LabError), match=cause):
        some_sessions(tmp_path, 1, 9, 1000)
    with pytest.raises((CapacityError, LabError), match="neither a folder nor a whole tar archive"):
        some_sessions(tmp_path / "a.json", 1, 9, 1000)


def test_messages_take_turns_whatever_the_spans_say():
    roles = "system", "assistant", "user", "user", "system", "assistant"
    messages = messages_for(TracedRequest(0, 414, 1, tuple(Span(n, 64, role) for n, role in enumerate(roles))), 0)
    assert [each["role"] for each in messages] == ["system", "user", "assistant", "user"]
    assert all(each["content"] for each in messages)
