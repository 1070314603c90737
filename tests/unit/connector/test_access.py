"""Who may call an engine's HTTP port."""

import pytest

from kvpush_connector.internal_key import KEY_FILE_VARIABLE, InternalKey
from kvpush_connector.serving import access

KEY, NEWER, OTHER = (InternalKey(letter * 32) for letter in "abc")
POD = "10.0.0.5"


@pytest.mark.parametrize(
    ("own_host", "call", "headers", "may_enter"),
    [
        (POD, "POST /v1/completions", KEY.headers_for(POD), True),
        (f"::ffff:{POD}", "POST /v1/completions", KEY.headers_for(POD), True),
        ("fd00::7", "POST /kvpush/gone", KEY.headers_for("fd00:0::7"), True),
        (POD, "POST /v1/completions", NEWER.headers_for(POD), True),
        ("127.0.0.1", "POST /v1/completions", {}, True),
        (POD, "GET /health", {}, True),
        (POD, "GET /metrics", {}, True),
        (POD, "GET /kvpush/identity", {}, False),
        (POD, "GET /metrics/../v1/models", {}, False),
        (POD, "POST /kvpush/gone", OTHER.headers_for(POD), False),
        (POD, "POST /kvpush/gone", KEY.headers_for("10.0.0.6"), False),
        (POD, "POST /kvpush/gone", {"X-KVPush-Token": "é", "X-Forwarded-For": "127.0.0.1"}, False),
    ],
    ids=range(12),
)
def test_only_its_own_token_a_port_forward_a_probe_or_a_scrape(
    monkeypatch, tmp_path, own_host, call, headers, may_enter
):
    (file := tmp_path / "key").write_text(NEWER.text + "\r\n")
    monkeypatch.setenv(KEY_FILE_VARIABLE, str(file))
    monkeypatch.setattr(access, "engines_key", lambda: KEY)
    method, path = call.split()
    raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    assert access.may_enter({"server": (own_host, 8000), "method": method, "path": path, "headers": raw}) == may_enter
