"""What `kvpush bench` makes, and what it concludes from its trials."""

import asyncio
import json
import re

import aiohttp
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from kvpush_capacity.bench import agent
from kvpush_capacity.bench.chats import Chat, send_chat
from kvpush_capacity.bench.protocol import Outcome, Seen, Setup, System
from kvpush_capacity.bench.results import Repeat, sum_up
from kvpush_capacity.bench.routers import args_for
from kvpush_capacity.errors import CapacityError
from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.rate_search import RateSearch
from kvpush_capacity.traces.load import Load
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_capacity.trial import draw_trial
from kvpush_cli.bench import remote, users
from kvpush_cli.bench.job import build_job, router_container
from kvpush_cli.bench.page import as_html
from kvpush_cli.bench.report import Report, as_json
from kvpush_cli.bench.verdict import cautions, verdict
from kvpush_common.router_contract import REPORT_ROUTE, Demand, RouterReport
from kvpush_connector.contract import Role
from kvpush_lab.processes import free_port
from kvpush_operator.api.resource import read_inference
from tests.support.resources import children, resource
from tests.support.scripted_engines import event, open_stream

LOAD, AIMS = Load.of("<script>", [TracedRequest(n, 900, 100) for n in range(99)]), Objectives()


def report_of(ours, theirs, busiest_client=0.1, late_seconds=0):
    """Each system serves its rate, and next to nothing above it."""
    report = Report(read_inference(resource()), dict.fromkeys(Role, 2), 4, 4, 10**6, LOAD, AIMS, 60, False)
    for system, rates in ((System.CONFIGURED, ours), (System.UNSPLIT, theirs)):
        for most in rates:
            report.repeats.setdefault(system, []).append(
                repeat := Repeat(RateSearch(max(most, 1) / 1.01, 1.02, 1.05, 2))
            )
            while rate := repeat.search.next_rate:
                trial = draw_trial(LOAD, AIMS, rate, 60, 0)
                seen = Seen(Served(0.5 if rate < most else 9, 0.02, "split"), 900, late_seconds)
                repeat.note(sum_up(trial, Outcome([seen] * len(trial.requests), busiest_client, 0.1), AIMS))
    return report


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ((6, 9, 12.3), (4, 6.1, 8), "kvpush wins. As configured, qwen serves 1.50 times"),
        ((4, 4.1, 4), (5, 5, 5.1), "Unsplit wins"),
        ((4, 8, 6), (5, 5, 5), "within the noise"),
        ((5.1, 5.1, 5.1), (5, 5, 5), "within the noise"),
        ((9,), (3,), "One repeat cannot tell"),
        ((5, 5), (0, 0), "kvpush wins. The same GPUs unsplit met the objectives at no rate"),
        ((5, 5), (0, 4), "unsplit met the objectives at no rate"),
    ],
)
def test_a_difference_counts_only_if_it_is_beyond_the_spread_of_the_repeats(ours, theirs, words):
    assert words in verdict(report := report_of(ours, theirs))
    assert json.dumps(as_json(report), allow_nan=False)


@pytest.mark.parametrize("trouble", [{"busiest_client": 0.95}, {"late_seconds": 0.5}])
def test_a_load_generator_that_was_the_limit_is_named_first(trouble):
    assert verdict(report := report_of((6, 6), (4, 4), **trouble)).startswith("The load generator was the limit")
    assert "--clients" in str(cautions(report)) and not cautions(report_of((6, 6), (4, 4)))


def test_tokens_are_counted_for_each_gpu_and_hour_and_the_page_stands_alone():
    report = report_of((6, 6), (0, 4))
    assert report.figures(System.CONFIGURED).tokens_per_gpu_hour.median == pytest.approx(6 * 1000 * 3600 / 4, rel=0.02)
    page = as_html(report)
    assert page.count("<svg") == 4 and "<script" not in page and "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)


def test_the_pod_is_a_routers_but_joins_no_service_and_its_routers_have_no_door():
    tenants = [{"name": "a", "weight": 3, "tokensPerMinute": 9, "maxConcurrentRequests": 1}]
    router = {"tenantKeysSecretRef": {"name": "teams"}, "tenants": tenants, "tlsSecretRef": {"name": "tls"}}
    router["podTemplate"] = {"metadata": {"labels": {"model": "qwen"}}, "spec": {"tolerations": [{"key": "ml"}]}}
    given = resource(router=router, objectives={"timeToFirstTokenMilliseconds": 900})
    (template,) = (each["spec"]["template"] for each in children(given) if each["kind"] == "Deployment")
    pod = build_job(read_inference(given), template, 3)["spec"]["template"]
    assert pod["metadata"]["labels"]["kvpush.io/role"] == "bench" and pod["spec"]["tolerations"] == [{"key": "ml"}]
    assert pod["spec"]["readinessGates"] and "ports" not in pod["spec"]["containers"][0]
    args = args_for(System.FIXED, router_container(template)["args"])
    assert {"--ttft-objective-ms=900", "--tenant-weight=a=3"} <= set(args)
    assert [each for each in args if each.startswith("--roles")][-1] == "--roles=Fixed"
    assert not re.search("tls|keys|port|host|per-minute=a|concurrent", " ".join(args))


async def test_an_agent_whose_command_has_gone_ends_by_itself():
    async with asyncio.timeout(5):
        await agent.serve(port := free_port(), None, silence_seconds=0.05)
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", port)


async def serve(path, handler):
    (app := web.Application()).router.add_route("*", path, handler)
    return TestClient(TestServer(app))


async def test_a_call_to_the_agent_outlasts_an_api_server_that_is_away(monkeypatch):
    async def is_away():
        await server.start_server()
        raise aiohttp.ClientConnectionError

    async def no_engines(_):
        return web.json_response([])

    monkeypatch.setattr(remote, "RETRY_SECONDS", 0)
    (app := web.Application()).router.add_put("/engines", no_engines)
    server = TestServer(app, port=free_port())
    async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as http:
        assert await remote.Remote(http, is_away).set_up(Setup([], [], 1, [], 1)) == []
    await server.close()


async def test_users_are_seen_before_and_during_a_benchmark_and_health_checks_are_not(monkeypatch):
    monkeypatch.setattr(users, "WATCH_SECONDS", 0.01)

    async def account(_):
        return web.Response(body=msgspec.json.encode(RouterReport(demand=demand)))

    async with await serve(REPORT_ROUTE, account) as router:
        watch, demand = users.Users([router]), Demand(placed_requests=1, generating_idle_seconds=5)
        with pytest.raises(CapacityError, match=r"idle for 5 s.*--while-serving"):
            await watch.refuse_if_any()
        for demand in (Demand(0), Demand(0, placed_requests=1, generating_idle_seconds=61)):  # noqa: B007
            await watch.refuse_if_any()
        demand = Demand(0, placed_requests=2)
        with pytest.raises(CapacityError, match="a user's request has come"):
            await asyncio.wait_for(watch.stop_when_they_come(), 5)


def usage(tokens):
    return event(usage={"prompt_tokens": 77, "completion_tokens": tokens})


@pytest.mark.parametrize(
    ("stream", "hangs", "error"),
    [
        (usage(1) + usage(5) + b"data: [DONE]\n\n", False, ""),
        (usage(1) + usage(5) + b'data: {"usa', True, ""),
        (usage(1), False, "the stream ended early."),
        (usage(1) + event(error={"message": "lost\x1b[2J"}), False, "lost [2J."),
        (b": keep-alive\n\n", True, None),
    ],
)
async def test_a_stream_counts_if_it_is_whole_or_was_cut_off_by_the_trials_end(stream, hangs, error):
    async def answer(request):
        await (response := await open_stream(request)).write(stream)
        await (asyncio.Event().wait() if hangs else asyncio.sleep(0))
        return response

    async with await serve("/v1/chat/completions", answer) as engine, aiohttp.ClientSession() as http:
        now, url = asyncio.get_running_loop().time(), str(engine.server.make_url("")).rstrip("/")
        seen = await send_chat(
            http, Chat(0, 0, TracedRequest(0, 50, 5), url, {}, "", now - 3, now + (0.4 if hangs else 9))
        )
    assert (bool(seen.served), seen.error) == (error == "", error or "")
    assert not seen.served or (seen.served.ttft >= 3 and seen.prompt_tokens == 77)  # from when it was due
