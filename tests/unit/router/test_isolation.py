"""With no option set, no tenant and no stranger can see or hold what is another's."""

import asyncio
import json
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web

from kvpush_connector.internal_key import TOKEN_HEADER, InternalKey
from kvpush_connector.receipt import Receipt
from kvpush_lab.processes import free_port
from kvpush_router.budget import Budget, Lease
from kvpush_router.http import tls
from kvpush_router.http.limits import unclaimed
from tests.support.scripted_engines import event, hang, open_stream, status

MIB = 2**20
A, B = {"X-Api-Key": "a"}, {"X-Api-Key": "b"}
KEY = InternalKey("k" * 64)
OUTSIDER = {"X-Forwarded-For": "10.0.0.9"}  # since the test's own connections are by loopback
LARGE_HEADERS = b"".join(b"X-%d: %s\r\n" % (number, b"a" * 16_000) for number in range(120))


@pytest.fixture
def keys(tmp_path):
    (folder := tmp_path / "keys").mkdir()
    for tenant in "ab":
        (folder / tenant).write_text(tenant)
    return {"tenant_keys_folder": folder}


async def send(rig, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.router.settings.port)
    rig.at_end(lambda: reader and writer.transport.abort())
    writer.write(data)
    return reader


def with_image(**part):
    return [{"role": "user", "content": [{"type": "image_url", **part}]}]


async def test_one_tenants_prompt_never_seems_cached_to_another(rig, keys):
    await rig.start(min_remote_prefill_tokens=256, **keys)
    rig.decode[0].progress = "generating"
    for tenant in (A, B):
        assert (await rig.ask(headers=tenant, prompt="word " * 900)).headers["X-KVPush-Served"] == "split"
    first, second = rig.decode[0].seen
    assert first.body["cache_salt"] != second.body["cache_salt"] and "local_below" not in second.transfer


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize", "/invocations"])
async def test_a_media_id_is_its_tenants_own_however_it_is_written_and_a_tools_data_is_left_alone(rig, keys, path):
    await rig.start(0, 1, **keys)
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": {"uuid": "u1"}}}]}
    plain = json.dumps({"messages": [*with_image(uuid="u1", image_url=None), call], "temperature": float("nan")})
    for tenant, data in ((A, plain), (A, plain.replace('"uuid": "u1", ', r'"\u0075uid": "\u00751", ')), (B, plain)):
        assert (await rig.http.post(path, data=data, headers=tenant)).status == 200
    first, again, other = (seen.body["messages"][0]["content"][0]["uuid"] for seen in rig.decode[0].seen)
    assert "u1" != first == again != other
    assert all(seen.body["messages"][1] == call for seen in rig.decode[0].seen)


async def test_a_part_that_only_vllms_parser_could_read_cannot_hide_a_media_id(rig, keys):
    await rig.start(0, 1, **keys)
    data = b'{"messages": [{"role": "user", "content": [{"\xed\xa0\x80": 1, "uuid": "u1"}]}]}'
    assert (await rig.http.post("/v1/chat/completions", data=data, headers=A)).status == 400


async def test_media_named_only_by_its_id_is_served_by_the_engine_that_has_it(rig):
    await rig.start(1, 5)
    engines = rig.prefill + rig.decode
    for holder in (*engines, None):
        for each in engines:
            each.alone = each.answer if each is holder else status(400, "Cache miss, but data is not provided.")
        response = await rig.ask("/v1/chat/completions", messages=with_image(uuid="u1", image_url=None))
        assert json.loads(response.content_bytes).get("text") == (holder and holder.name)
    assert (response.status, b"Cache miss" in response.content_bytes) == (400, True)


async def test_a_stored_response_is_read_continued_and_cancelled_only_by_its_tenant(rig, keys):
    await rig.start(0, 2, **keys)
    await rig.ask("/v1/responses", headers=A, input="Hello")
    ((stored,),) = (each.seen for each in rig.decode if each.seen)
    path = f"/v1/responses/{stored.body['request_id']}"
    for tenant, expected in ((A, 200), (B, 404)):
        follow_up = await rig.ask("/v1/responses", headers=tenant, previous_response_id=stored.body["request_id"])
        read, cancel = await rig.http.get(path, headers=tenant), await rig.http.post(f"{path}/cancel", headers=tenant)
        assert [each.status for each in (follow_up, read, cancel)] == [expected] * 3
    assert sorted(len(each.seen) for each in rig.decode) == [0, 4]


async def test_only_insiders_see_the_report_and_other_tenants_series(rig, keys):
    await rig.start(internal_key=KEY, **keys)
    for tenant in (A, B):
        await rig.ask(headers=tenant)
    await rig.http.get("/health")

    async def sees(headers, query=""):
        page = await (await rig.http.get(f"/metrics{query}", headers=headers)).text()
        assert "kvpush_router_requests_total{" in page
        report = await rig.http.get(f"/kvpush/account{query}", headers=headers)
        return "".join(name for name in "ab" if f'tenant="{name}"' in page), report.status

    assert await sees(OUTSIDER) == await sees(OUTSIDER | KEY.headers_for("10.0.0.9"), "?token=é") == ("", 403)
    assert await sees(OUTSIDER | A) == ("a", 403)
    assert await sees(OUTSIDER, f"?token={KEY.metrics_token}") == ("ab", 403)
    assert await sees(OUTSIDER | KEY.headers_for("127.0.0.1")) == await sees({}) == ("ab", 200)
    assert all(KEY.opens("127.0.0.1", seen.headers[TOKEN_HEADER]) for seen in rig.decode[0].seen + rig.prefill[0].seen)


@pytest.mark.parametrize("ending", [b"", b"\r\n"], ids=["unfinished", "idle"])
async def test_callers_with_no_key_hold_none_of_the_budget_and_only_so_much_beside_it(rig, keys, monkeypatch, ending):
    monkeypatch.setattr(unclaimed, "MOST_BYTES", 8 * MIB)
    await rig.start(0, 1, body_memory_mib=8, **keys)
    readers = [await send(rig, b"GET /health HTTP/1.1\r\nHost: a\r\n" + LARGE_HEADERS + ending) for _ in range(12)]
    ends = [asyncio.create_task(reader.read()) for reader in readers]
    await rig.until(lambda: sum(each.done() for each in ends) >= (12 if ending else 10))
    assert (rig.router.budget.used, rig.router.connections.unclaimed.used <= 9 * MIB) == (0, True)
    assert (await rig.ask(headers=A, prompt="a" * 2 * MIB)).status == 200
    for each in ends:
        each.cancel()
    await asyncio.gather(*ends, return_exceptions=True)


async def test_large_headers_with_a_key_are_served_and_not_kept(rig, keys):
    await rig.start(0, 1, **keys)
    reader = await send(rig, b"GET /version HTTP/1.1\r\nHost: a\r\nX-Api-Key: a\r\n" + LARGE_HEADERS + b"\r\n")
    assert b"200 OK" in await reader.read()
    await rig.until(lambda: not rig.router.budget.used)


async def test_one_tenants_unread_streams_do_not_keep_anothers_large_body_waiting(rig, keys):
    await rig.start(0, 1, body_memory_mib=8, queue_seconds=5, **keys)
    decode = rig.decode[0]

    async def endless(request, seen):
        if not seen.body.get("stream"):
            return await decode.answer(request, seen)
        response = await open_stream(request)
        for _ in range(2**12):
            await response.write(event(text="x" * 2**16))
        return response

    decode.alone, body = endless, b'{"prompt": "a", "stream": true}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Api-Key: a\r\nContent-Length: %d\r\n\r\n" % len(body)
    for _ in range(6):
        await send(rig, head + body)
    await rig.until(lambda: rig.router.budget.used >= 6 * MIB)
    assert (await rig.ask(headers=B, prompt="a" * 2 * MIB)).status == 200
    assert 0 < rig.metric("stalled_clients_total", phase="read") < 6


async def test_strangers_cannot_push_out_a_running_stream_whose_client_sent_a_late_blank_line(rig, keys):
    await rig.start(0, 1, **keys)
    rig.decode[0].alone, body = hang, b'{"prompt": "a"}'
    _, writer = await asyncio.open_connection("127.0.0.1", rig.router.settings.port)
    rig.at_end(writer.transport.abort)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Api-Key: a\r\nContent-Length: 15\r\n\r\n" + body)
    await rig.until(lambda: rig.decode[0].seen)
    writer.write(b"\r\n")
    assert b"200" in await (await send(rig, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")).readline()
    assert rig.router.connections.unclaimed.used < 2 * unclaimed.CONNECTION_BYTES


def test_a_journal_is_dropped_before_a_reader_is_cut_off():
    budget, taken = Budget(800), []
    for what, size in (("reader", 300), ("journal", 100), ("journal", 100)):
        (lease := Lease(budget, is_for_reader=what == "reader")).try_grow(size)
        lease.make_optional(lambda what=what: taken.append(what))
    assert (Lease(budget).try_grow(350), taken) == (True, ["journal"])


def test_room_is_taken_back_from_the_tenant_that_holds_the_most():
    budget, taken = Budget(800), []
    for tenant, size in (("quiet", 200), *[("greedy", 50)] * 10):
        (lease := Lease(budget, tenant)).try_grow(size)
        lease.make_optional(lambda tenant=tenant: taken.append(tenant))
    assert (Lease(budget, "other").try_grow(200), taken) == (True, ["greedy"] * 2)


@pytest.mark.parametrize("stream", [False, True])
async def test_work_that_was_cut_short_is_charged_by_the_engines_count(rig, keys, stream):
    await rig.start(0, 1, **keys)
    decode = rig.decode[0]

    async def slowly(request, seen):
        if stream:
            await (await open_stream(request)).write(event(text="two hundred tokens at once"))
        await asyncio.Event().wait()

    decode.alone, decode.receipt = slowly, Receipt(29_000, 201)
    asking = asyncio.create_task(rig.ask(headers=A, stream=stream))
    await rig.until(lambda: decode.seen)
    asking.cancel()
    await rig.until(lambda: rig.metric("tenant_tokens_total", tenant="a"))
    assert [rig.metric("tenant_tokens_total", kind=kind) for kind in ("prompt", "completion")] == [29_000, 201]
    assert rig.router.scheduler.fair_share.standing("a") > 20_000


async def test_the_list_of_models_has_what_any_engine_has_loaded(rig):
    def lists(*names):
        async def script(request, seen):
            return web.json_response({"object": "list", "data": [{"id": name} for name in names]})

        return script

    await rig.start(1, 3)
    for engine in rig.prefill + rig.decode:
        engine.alone = lists("base", "tuned") if engine is rig.decode[1] else lists("base")
    for _ in range(10):
        assert (await (await rig.http.get("/v1/models")).json())["data"] == [{"id": "base"}, {"id": "tuned"}]
        assert (await rig.http.get("/v1/models/tuned")).status == 200


async def test_https_follows_its_files_and_the_plain_port_serves_no_request(rig, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tls, "POLL_SECONDS", 0.01)
    cert, key, plain = tmp_path / "tls.crt", tmp_path / "tls.key", free_port()

    def issue():
        authority, trusting = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(trusting)
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return trusting

    async def ask(trusting):
        url = f"https://127.0.0.1:{rig.router.settings.port}/v1/completions"
        async with aiohttp.ClientSession() as session:
            for body in ({"prompt": "a" * MIB, "stream": True}, {"prompt": "a"}):
                async with session.post(url, json=body, ssl=trusting) as response:
                    assert (await response.read()).count(b"word") == 100_000
                assert (response.headers.get("Connection") == "close") == ("stream" in body)
        return response.status

    async def at_length(request, seen):
        if not seen.body.get("stream"):
            return web.json_response("word" * 100_000)
        response = await open_stream(request)
        for _ in range(20):
            await response.write(event(text="word" * 5000))
            await asyncio.sleep(0)
        return response

    caplog.set_level("INFO")
    old = issue()
    await rig.start(0, 1, tls_cert_file=cert, tls_key_file=key, monitoring_port=plain)
    rig.decode[0].alone = at_length
    cert.write_text("half written")
    await rig.until(lambda: "is not used" in caplog.text)
    assert await ask(old) == 200
    new = issue()
    await rig.until(lambda: "certificate read" in caplog.text)
    assert await ask(new) == 200
    async with aiohttp.ClientSession(f"http://127.0.0.1:{plain}") as session:
        assert [(await session.get(path)).status for path in ("/health", "/v1/models")] == [200, 404]
