"""Routers' log lines, as the real router writes them and as people save them."""

import gzip
import json
import logging
from itertools import combinations

import pytest

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.traces.files import read_trace
from kvpush_capacity.traces.load import read_load
from kvpush_capacity.traces.text import messages_for
from kvpush_common.logs import JsonFormatter
from kvpush_connector.internal_key import InternalKey
from tests.unit.router.conftest import rig  # noqa: F401


def line(second, prompt, repeated=0, conversation="", prefix="system", seconds=1, **more):
    fields = {"time": f"2026-03-01T10:{second // 60:02}:{second % 60:02}.000+00:00", "level": "info"}
    fields |= {"message": "request", "request_id": f"{second}{conversation}", "total_ms": 1e3 * seconds}
    fields |= {"prompt_tokens": prompt, "completion_tokens": 48, "repeated_tokens": repeated}
    return json.dumps(fields | {"conversation": conversation, "prefix": prefix} | more)


JOINED = json.dumps({"time": "2026-03-01T10:00:00.000+00:00", "message": "engine joined"})
LOG = [
    JOINED,
    line(1, 1600, conversation="a"),
    line(3, 1280, 1024, conversation="b"),
    line(4, 0, conversation="refused", completion_tokens=0),
    line(9, 1920, 1640, conversation="a"),
    line(20, 2400, 1950, conversation="a", seconds=2),
]


def saved(tmp_path, data):
    (path := tmp_path / "routers.log").write_bytes(data if isinstance(data, bytes) else "\n".join(data).encode())
    return path


def shared_tokens(one, other):
    return sum(span.tokens for span in set(one.spans) & set(other.spans))


def test_turns_become_a_session_and_other_conversations_share_only_what_they_repeat(tmp_path):
    first, second, third, other = read_trace(saved(tmp_path, LOG))
    assert [(it.at, it.pause, bool(it.session)) for it in (first, second, third, other)] == [
        (0, None, True),
        (8, 7, True),
        (18, 9, True),
        (2, None, False),
    ]
    assert [shared_tokens(*pair) for pair in ((first, second), (second, third), (third, other))] == [1600, 1920, 1024]
    assert [each["role"] for each in messages_for(second, 1)] == ["user", "assistant", "user"]
    assert messages_for(third, 2)[:3] == messages_for(second, 1)


def test_a_session_that_began_before_the_log_is_not_taken_for_a_new_prompt(tmp_path):
    load = read_load(str(saved(tmp_path, [line(1, 100_000, 99_200, "a"), line(9, 101_000, 100_000, "a")])))
    assert (load.prompt_tokens, load.new_tokens) == (100_500, 900)


def test_such_sessions_share_their_system_prompt_and_not_each_others_history(tmp_path):
    old = [line(n, 51_200, 50_000, f"old {n}") for n in range(3)]
    load = read_load(str(saved(tmp_path, [*old, line(5, 2400, 2048, "new")])))
    assert {shared_tokens(one.traced, other.traced) for one, other in combinations(load.requests, 2)} == {2048}
    assert [each.old_tokens for each in load.requests] == [50_000, 50_000, 50_000, 2048]


def test_requests_that_overlap_are_no_turns_of_one_session(tmp_path):
    trace = read_trace(saved(tmp_path, [line(5, 800, 0, "same", seconds=5), line(6, 800, 800, "same", seconds=4)]))
    assert [(each.at, each.pause) for each in trace] == [(0, None), (2, None)]


@pytest.mark.parametrize(
    "data",
    [
        [f"[pod/qwen-router-7d9/router] 2026-03-01T10:00:00.123456789Z {each}" for each in LOG],
        ['Defaulted container "router" out of: router, proxy', *LOG[3:], "", "  ", *LOG[:3]],
        [*LOG, *LOG[2:]],
        "\r\n".join(LOG).encode("utf-8-sig"),
        "\r\n".join(LOG).encode("utf-16"),
        gzip.compress("\n".join(LOG).encode()),
    ],
    ids=["prefixes", "two routers", "saved twice", "windows", "powershell", "gzip"],
)
def test_a_log_as_people_save_it_gives_the_same_trace(tmp_path, data):
    assert read_trace(saved(tmp_path, data)) == read_trace(saved(tmp_path, LOG))


@pytest.mark.parametrize("bad", [LOG[1][:60], "error: lost the connection", line(5, -1), line(5, "many"), "{" * 9999])
def test_any_other_line_is_named(tmp_path, bad):
    with pytest.raises(CapacityError, match=r"routers\.log, line 4: it is not a line of a router's log"):
        read_trace(saved(tmp_path, [*LOG[:2], "", bad, *LOG[2:]]))


async def test_what_a_router_logs_replays_its_sessions_and_holds_no_hash_that_could_be_guessed(rig, tmp_path, caplog):  # noqa: F811
    caplog.set_level(logging.INFO, "kvpush_router")
    system, logs = {"role": "system", "content": "Be brief. " * 800}, []
    turns = [system, {"role": "user", "content": "Why?"}]
    later = [*turns, {"role": "assistant", "content": "So. " * 40}, {"role": "user", "content": "And? " * 400}]
    for key in ("a" * 32, "b" * 32):
        caplog.clear()
        await rig.start(prefill=0, internal_key=InternalKey(key))
        for messages in (turns, later, [system, {"role": "user", "content": "Other. " * 300}]):
            for engine in rig.decode:
                engine.usage = {"prompt_tokens": len(json.dumps(messages)) // 4, "completion_tokens": 40}
            await rig.ask("/v1/chat/completions", messages=messages)
        await rig.until(lambda: len([each for each in caplog.messages if each == "request"]) == 3)
        logs.append(list(map(JsonFormatter().format, caplog.records)))
    first, second, other = read_trace(saved(tmp_path, logs[0]))
    assert first.session == second.session != other.session
    assert shared_tokens(first, second) == pytest.approx(2000, abs=40)
    assert shared_tokens(first, other) == pytest.approx(2000, rel=0.25)
    hashes = [{json.loads(each).get(name) for each in log for name in ("conversation", "prefix")} for log in logs]
    assert len(hashes[0]) == 4 and hashes[0] & hashes[1] == {None} and "brief" not in str(logs)
