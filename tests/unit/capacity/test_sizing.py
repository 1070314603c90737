"""From a model's shape, or from engines' reports, to a resource."""

import json
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import yaml
from typer.testing import CliRunner

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.hardware import H100, H200
from kvpush_capacity.simulator.fleet import Fleet, System
from kvpush_capacity.sizing import prediction
from kvpush_capacity.sizing.advice import resource_for
from kvpush_capacity.sizing.estimated import Flags, estimate
from kvpush_capacity.sizing.kinds import Kind, can_pair, kinds_for
from kvpush_capacity.sizing.measured import Figure
from kvpush_capacity.sizing.model_shape import read_shape
from kvpush_capacity.sizing.prediction import Layout, Limit, Prediction, Predictor
from kvpush_capacity.sizing.search import HEADROOM, Family, Search, find_layouts
from kvpush_capacity.traces.load import Load, read_load
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_cli.main import app
from kvpush_connector.contract import Role
from kvpush_lab.hardware.profiles import PACED, Profile
from kvpush_operator.api.resource import read_inference
from kvpush_router.settings import Roles
from tests.support.examples import MODELS
from tests.support.resources import resource

KIND = Kind(1, 1, 1, PACED)


def shape_of(name):
    return read_shape(MODELS[name].config, None, False)


def kinds(name, running=None, role=Role.DECODE, **spec):
    return kinds_for(role, read_inference(resource(**spec)).spec, name and shape_of(name), running or {})


def even_load(prompt, answer):
    return Load.of("even", [TracedRequest(0, prompt, answer) for _ in range(500)])


@pytest.fixture
def few_requests(monkeypatch):
    monkeypatch.setattr(prediction, "ENOUGH_REQUESTS", 25)
    monkeypatch.setattr(prediction, "PRECISION", 1.3)
    monkeypatch.setattr(prediction, "MOST_ENDPOINT_SECONDS", 20)
    monkeypatch.setattr(prediction, "USUAL_SECONDS", 20)


@pytest.mark.parametrize(
    "name", sorted(MODELS.keys() - {"Llama-3.1-405B-Instruct-FP8"})
)  # which leaves layers unquantized
def test_the_weights_size_follows_from_the_config(name):
    assert shape_of(name).weight_bytes / 1e9 == pytest.approx(MODELS[name].gigabytes, rel=0.05, abs=1.5)


def test_an_estimate_is_near_the_profile_that_was_fitted_to_measured_runs():
    ours, fitted = estimate(shape_of("Qwen3-32B"), H100, 2, Flags()), Profile.SMALL.hardware
    for figure in (lambda it: it.step.fixed, lambda it: it.step.per_token, lambda it: it.cache_tokens):
        assert figure(ours) == pytest.approx(figure(fitted), rel=0.05)


def test_only_sizes_that_hold_the_weights_and_the_longest_request_are_offered():
    def tensors(*args, profile="p5en"):
        engine = {"image": "vllm", "args": list(args)}
        return [it.tensor for it in kinds("Llama-3.3-70B-Instruct", engine=engine, hardware={"profile": profile})]

    assert (tensors(), tensors(profile="p5"), tensors("--max-model-len", "500k")) == ([2, 4, 8], [4, 8], [4, 8])
    assert tensors("--max-model-len", "500k", "--kv-cache-dtype=fp8") == [2, 4, 8]
    assert tensors("--max_model_len=1K", "--gpu-memory-utilization=0.99", profile="p5") == [2, 4, 8]
    with pytest.raises(CapacityError, match="812 GB do not fit 8 such GPUs"):
        kinds("Llama-3.1-405B-Instruct", hardware={"profile": "p5"})


def test_decode_has_no_more_ranks_than_prefill_and_the_kv_heads():
    shape = shape_of("Qwen3-235B-A22B-Instruct-2507-FP8")
    pairs = [can_pair(replace(KIND, tensor=p), replace(KIND, tensor=d), shape) for p, d in ((2, 4), (4, 8), (8, 8))]
    assert pairs == [True, False, True]
    assert not can_pair(replace(KIND, tensor=4), replace(KIND, tensor=3), shape)  # since one must divide the other


def test_running_engines_give_their_own_step_times_and_correct_the_other_sizes():
    guess = estimate(shape_of("Qwen3-32B"), H200, 1, Flags())
    slow = replace(guess.slowed(1.5), cache_tokens=150_000)
    fleet = Fleet(System(1, 1), slow)
    fleet.replay([TracedRequest(n / 2, 500 + n % 7 * 700, 40) for n in range(120)], lambda *_: None)
    running = {r: [msgspec.structs.replace(it.identity, load=it.report()) for it in fleet.engines[r]] for r in Role}
    own, larger, *_ = kinds("Qwen3-32B", running)
    assert {Figure.STEP, Figure.TOKEN, Figure.CACHE} <= own.measured and not larger.measured
    assert own.hardware.cache_tokens == 150_000
    assert own.hardware.step.mean_seconds(2000, 0, 0) == pytest.approx(slow.step.mean_seconds(2000, 0, 0), rel=0.1)
    assert larger.hardware.step.fixed == pytest.approx(1.5 * kinds("Qwen3-32B")[1].hardware.step.fixed, rel=0.1)
    assert [each.tensor for each in kinds(None, running)] == [1]
    with pytest.raises(CapacityError, match="no measured step times"):
        kinds(None)


class Known(Predictor):
    def predict(self, layout, guess):
        return Prediction(layout, layout.engines**1.2, Limit.TOKENS, layout)


@pytest.mark.parametrize(("rate", "engines"), [(0.5, 2), (3, 3), (3.5, 4), (10, 8), (100, 74)])
@pytest.mark.parametrize("guess", [0.3, 3])
def test_the_fewest_engines_are_found_from_any_guess_and_a_large_fleet_is_multiplied(rate, engines, guess):
    best = Search(Known(even_load(9, 9), Objectives(), Roles.FLEXIBLE), rate).cheapest_of(
        Family(KIND, KIND, 0.5, guess)
    )
    assert best.layout.engines == engines and best.rate >= HEADROOM * rate and best.simulated.engines <= 8


@pytest.mark.usefixtures("few_requests")
@pytest.mark.parametrize(("prompt", "rate", "splits"), [(3000, 1.2, True), (900, 0.2, False)])
def test_long_prompts_beside_a_tight_pace_are_split_and_a_light_load_is_not(prompt, rate, splits):
    search = Search(Predictor(even_load(prompt, 30), Objectives(2, 0.036), Roles.FLEXIBLE), rate)
    best, *others = find_layouts(search, dict.fromkeys(Role, (KIND,)), partial(can_pair, shape=None))
    assert bool(best.layout.prefills) is splits and best.rate >= rate
    assert all(each.layout.gpus > best.layout.gpus for each in others if bool(each.layout.prefills) is not splits)


def test_objectives_that_no_idle_engine_meets_are_named():
    for aims, cause in ((Objectives(2, 0.01), "even with one stream"), (Objectives(0.1, 1), "even alone")):
        with pytest.raises(CapacityError, match=cause):
            search = Search(Predictor(even_load(3000, 30), aims, Roles.FLEXIBLE), 1)
            find_layouts(search, dict.fromkeys(Role, (KIND,)), lambda *_: True)


@pytest.mark.parametrize("prefills", [0, 30])
def test_the_resource_keeps_all_else_and_stays_valid(prefills):
    roles = {role: {"autoscaling": {"minReplicas": 2, "maxReplicas": 4}, "args": ["--max-num-seqs=9"]} for role in Role}
    given = resource(**roles, autoscaling={"maxGPUs": 8}, router={"fallbackPolicy": "Fail"})
    given["metadata"] |= {"labels": {"team": "a"}, "annotations": {"kubectl.kubernetes.io/restartedAt": "now"}}
    layout = Layout(KIND, prefills, Kind(2, 2, 1, PACED), 40)
    sized = read_inference(resource_for(read_inference(given), layout, Objectives(), read_load("chat"), 500))
    spec = sized.spec
    assert sized.marks == {"labels": {"team": "a"}}
    assert (spec.prefill.replicas, spec.decode.parallelism.tensor, spec.decode.autoscaling.max_replicas) == (
        prefills,
        2,
        40,
    )
    assert (spec.autoscaling.max_gpus, spec.decode.args, spec.router.replicas) == (
        prefills + 80,
        ["--max-num-seqs=9"],
        8,
    )
    assert (spec.has_one_role, spec.router.fallback_policy) == ((False, "Fail") if prefills else (True, "Local"))


@pytest.mark.usefixtures("few_requests")
def test_the_command_prints_a_resource_with_its_reasons_as_comments(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["Qwen3-8B"].config), "utf-8-sig")
    (file := tmp_path / "qwen.yaml").write_text(yaml.safe_dump(resource()))
    (trace := tmp_path / "a\nkind: Secret.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        + "".join(f"2026-01-01 10:00:{n:02},20000,3\n" for n in range(0, 60, 3))
    )
    flags = ["-f", str(file), f"--model={tmp_path}", f"--load={trace}", "--ttft-objective-ms=2000"]
    output = CliRunner().invoke(app, ["size", *flags], catch_exceptions=False).stdout
    assert output.startswith("# Do not split: 1 unsplit at TP1") and "every figure is estimated" in output
    assert read_inference(yaml.safe_load(output)).spec.objectives.time_to_first_token_milliseconds == 2000
