import asyncio
import random
from contextlib import AsyncExitStack

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer
from typer.testing import CliRunner

from kvpush_cli.main import app
from kvpush_cli.verify.choices import sample_pairs
from kvpush_common.verify import checker
from kvpush_common.verify.comparison import Answer, distance, is_wrong, limit_for, noise_of
from kvpush_common.verify.lengths import choose_lengths, few_lengths
from kvpush_common.verify.speed import speed_between
from kvpush_connector.contract import Connector, Identity, Layout, Role
from kvpush_lab.processes import free_port
from kvpush_operator.runtime.check_round import LONGEST_PROMPT


def answer(*places):
    return Answer([max(place, key=place.get) for place in places], places)


def test_answers_that_part_at_a_near_tie_are_close_and_ones_with_other_tokens_are_far():
    one = answer({"a": -0.69, "b": -0.70}, {"x": -0.1, "y": -3})
    assert distance(one, answer({"a": -0.70, "b": -0.69}, {"p": -0.1, "q": -3})) == pytest.approx(0.01)
    assert distance(one, answer({"a": -0.69, "b": -0.70}, {"p": -0.1, "q": -3})) == pytest.approx(2.9)


def test_one_outlier_is_forgiven_unless_it_is_gross():
    limit = limit_for(0.1, "bfloat16")
    assert [is_wrong(each, limit) for each in ([0.3], [0.6, 0.1, 0.1], [0.6, 0.1, 0.6], [5, 0.1, 0.1])] == [0, 0, 1, 1]


def test_an_outlier_among_the_unsplit_runs_neither_raises_the_limit_nor_is_a_fault():
    assert noise_of([0.05] * 12 + [1.5]) == 0.05
    assert is_wrong([2.5] * 3, limit_for(0.9, "bfloat16"))


@pytest.mark.parametrize("window", [128, 1000])
def test_lengths_surround_each_edge_and_those_that_do_not_fit_are_named(window):
    lengths, skipped = choose_lengths(Layout(16, 8192, 131_072, "bfloat16", window), longest=4000)
    assert {15, 16, 17, window - 1, window, window + 1} <= set(lengths)
    assert (max(lengths) <= 4000, skipped) == (True, [8191, 8192, 8193, 8224])


@pytest.mark.parametrize("window", [128, 1000])
@pytest.mark.parametrize("choose", [choose_lengths, few_lengths])
def test_past_a_window_even_the_short_check_has_both_sides_of_each_edge(choose, window):
    lengths, _ = choose(Layout(16, 8192, 131_072, "bfloat16", window), longest=4000)
    past_the_window = {length % 16 for length in lengths if length > window + 16}
    assert {15, 0, 1, (window - 1) % 16, window % 16, (window + 1) % 16} <= past_the_window


@pytest.mark.parametrize("chunk", [2048, 8192, 16_384, 32_768])
def test_a_rollouts_check_has_a_prompt_of_two_chunks_at_each_usual_size(chunk):
    lengths, _ = few_lengths(Layout(128, chunk, 131_072, "bfloat16"), LONGEST_PROMPT)
    assert max(lengths) > chunk


def test_a_sample_keeps_to_pairs_in_use_and_repeats_no_engine_before_it_must():
    pairs = [(f"p{p}", f"d{d}") for p in range(64) for d in range(64)]
    in_use = {(f"p{p}", f"d{(p + step) % 64}") for p in range(64) for step in range(4)}
    sample = sample_pairs(pairs, in_use, 16, random.Random(1))
    assert set(sample) <= in_use
    assert len({name for pair in sample for name in pair}) == 32


def test_fixed_cost_and_bandwidth_come_from_the_pushes_of_this_run():
    def totals(small, large):
        sizes = {"small": (small, 1e6), "large": (large, 1e8)}
        each = {kind: (count, count * size, count * (0.002 + size / 1e10)) for kind, (count, size) in sizes.items()}
        return {(kind, part): each[kind][at] for kind in each for at, part in enumerate(("count", "bytes", "seconds"))}

    before, after = totals(5, 5), totals(12, 8)
    for earlier in (before, after):
        earlier["large", "seconds"] += 60  # a slow push of long ago
    speed = speed_between(before, after)
    assert (speed.fixed_seconds, speed.bytes_per_second) == pytest.approx((0.002, 1e10))
    assert speed_between(before, before).bytes_per_second is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either a resource's name"),
        (["qwen", "--prefill=http://127.0.0.1:1"], "either a resource's name"),
        (["--prefill=nonsense", "--decode=http://127.0.0.1:1"], "not a server's address"),
        ([f"--{role}=http://127.0.0.1:{free_port()}" for role in ("prefill", "decode")], "cannot be reached"),
    ],
    ids=["nothing", "both", "no address", "no engine"],
)
def test_bad_input_is_named(arguments, words):
    result = CliRunner().invoke(app, ["verify", *arguments])
    assert (result.exit_code, words in result.stderr) == (1, True)


@pytest.mark.parametrize("content", ["", "hello", "a: [b"])
def test_a_malformed_kubeconfig_is_named(tmp_path, content):
    (tmp_path / "config").write_text(content)
    result = CliRunner().invoke(app, ["verify", "qwen"], env={"KUBECONFIG": str(tmp_path / "config")})
    assert (result.exit_code, "cannot log in to Kubernetes" in result.stderr) == (1, True)


@pytest.fixture
async def engines():
    """Starts engines that give one answer to every prompt, with the given faults."""
    async with AsyncExitStack() as stack:
        pushes = []

        async def start(role, off_by=lambda body: 0, tokens=4, counts_pushes=True, ranks=1, **identity):
            async def complete(request):
                body = await request.json()
                params = body.get("kv_transfer_params", {})
                if params.get("do_remote_decode"):
                    return web.json_response({"kv_transfer_params": params})
                pushes.extend([params] if params and counts_pushes else [])
                off = off_by(body)
                logprobs = {"tokens": ["a"] * tokens, "top_logprobs": [{"a": -0.1 - off, "b": -3 - off}] * tokens}
                return web.json_response({"choices": [{"logprobs": logprobs}]})

            async def read(request):
                pages = {
                    "/kvpush/identity": msgspec.json.encode(
                        Identity(role, role, Connector.KV_PUSH, "127.0.0.1", 1, ranks, **identity)
                    ),
                    "/v1/models": b'{"data": [{"max_model_len": 64}]}',
                    "/kvpush/metrics": b'kvpush_push_seconds_count{peer_engine_id="decode",kind="small"} %d\n'
                    % len(pushes),
                }
                return web.Response(body=pages[request.path])

            server = web.Application()
            server.add_routes([web.post("/v1/completions", complete), web.get("/{path:.*}", read)])
            return f"--{role}={(await stack.enter_async_context(LocalServer(server))).make_url('')}"

        yield start


@pytest.mark.parametrize(
    ("faults", "status", "words"),
    [
        ({}, 0, "Passed"),
        ({"off_by": lambda body: 0.8}, 1, "own unsplit answers differ by 0.8"),
        ({"off_by": lambda body: 0.8 * (len(body["prompt"]) > 50)}, 1, "own unsplit answers differ by 0.8"),
        ({"tokens": 1}, 1, "gave 1 of the 4 tokens"),
        ({"counts_pushes": False}, 1, "counted only 0 pushes"),
        ({"problem": "it needs a restart"}, 1, "it needs a restart"),
    ],
    ids=["sound", "other weights", "off in long prompts", "cut short", "not pushed", "starved"],
)
async def test_a_decode_engine_passes_only_if_it_is_sound(engines, monkeypatch, faults, status, words):
    monkeypatch.setattr(checker, "COUNTERS_SECONDS", 0)
    flags = [await engines(Role.PREFILL), await engines(Role.DECODE, **faults)]
    result = await asyncio.to_thread(CliRunner().invoke, app, ["verify", *flags])
    assert (result.exit_code, words in result.stdout) == (status, True)


@pytest.mark.parametrize(("split_off_by", "status", "words"), [(0, 0, "Passed"), (0.8, 1, "Split answers are wrong")])
@pytest.mark.parametrize("ranks", [1, 2])
async def test_with_few_lengths_an_unsplit_outlier_is_no_fault_and_hides_none(
    engines, ranks, split_off_by, status, words
):
    outliers = iter([0.4])
    flags = [
        await engines(Role.PREFILL, lambda body: next(outliers, 0)),
        await engines(Role.DECODE, lambda body: split_off_by * ("kv_transfer_params" in body), ranks=ranks),
    ]
    result = await asyncio.to_thread(CliRunner().invoke, app, ["verify", *flags])
    assert (result.exit_code, words in result.stdout) == (status, True)


async def test_a_named_engine_that_nothing_pairs_with_is_not_passed_over(engines):
    flags = [await engines(Role.PREFILL), await engines(Role.DECODE), await engines(Role.DECODE, pairing_key="other")]
    result = await asyncio.to_thread(CliRunner().invoke, app, ["verify", *flags])
    assert (result.exit_code, f"{flags[2].partition('=')[2]} cannot be checked" in result.stderr) == (1, True)
