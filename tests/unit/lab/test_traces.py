import json

import pytest

from kvpush_lab.bench.replay import prompt_for
from kvpush_lab.errors import LabError
from kvpush_lab.goodput import Objectives, Served, summarise
from kvpush_lab.traces import TracedRequest, Workload, fitted, in_turn, read_trace, some_requests

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = [HEADER, "2023-11-16 18:17:04.5000000,30,8", "2023-11-16 18:17:03.0000000,4808,10"]


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_azures_format_is_read_in_order_of_time(tmp_path, encoding, line_end):
    (path := tmp_path / "trace.csv").write_text(line_end.join([*AZURE, "", ""]), encoding, newline="")
    assert read_trace(path) == [TracedRequest(0, 4808, 10), TracedRequest(1.5, 30, 8)]


def test_mooncakes_shared_blocks_become_shared_text(tmp_path):
    rows = [{"timestamp": 500 * n, "input_length": 1400, "output_length": 9, "hash_ids": [0, n + 1, 9]} for n in (0, 1)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, second = (prompt_for(each, n).split() for n, each in enumerate(fitted(read_trace(path), 1)))
    assert first[:512] == second[:512] and first[512:520] != second[512:520] and len(first) == 1400 - 30


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "time,tokens\n1,2", "request 1: it has no 'TIMESTAMP'"),
        ("a.csv", "\n".join([*AZURE, "2023-11-16 18:17:05,x,1"]), "request 3: invalid literal"),
        ("a.csv", f"{HEADER}\n2023-11-16 18:17:05,-1,1", "negative"),
        ("a.csv", f"{HEADER}\n2023-11-16 18:17:05", "request 1"),
        ("a.csv", HEADER, "has no requests"),
        ("a.csv", "\n".join(AZURE), "has 2 requests, and 5 are needed"),
        ("a.jsonl", "[1]", "request 1"),
        ("a.jsonl", HEADER, "request 1"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(LabError, match=cause):
        some_requests(tmp_path / name, Workload.CHAT, 0, 5)


def test_a_trace_keeps_its_bursts_when_it_is_stretched_cut_and_joined():
    trace = fitted([TracedRequest(at, 9000, 900) for at in (10, 11, 14)], per_second=1)
    assert [each.at for each in in_turn(trace, trace)] == [0, 0.5, 2, 3, 3.5, 5]
    assert (trace[0].prompt_tokens, trace[0].answer_tokens) == (3500, 500)


def test_goodput_counts_only_requests_that_meet_both_objectives():
    served = [Served(1, 0.03, "split"), Served(3, 0.03, "split"), Served(1, 0.05, "split"), Served()]
    summary = summarise(served, 2, Objectives())
    assert (summary.met, summary.goodput, summary.failed) == (0.25, 0.5, 1)
