"""Times `kvpush size` for a large fleet and the reading of a large trace, and checks the two guesses that it makes.

One is that a large fleet serves as much for each engine as a small one, which a simulation of the whole fleet checks.
The other is its estimate of step times, which is held against measured runs if there is a file of them.
"""

import gzip
import json
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from kvpush_capacity.goodput import Objectives, Served
from kvpush_capacity.hardware import H100, H200
from kvpush_capacity.simulator.fleet import Fleet, System
from kvpush_capacity.sizing.estimated import Flags, estimate
from kvpush_capacity.sizing.model_shape import read_shape
from kvpush_capacity.traces.load import Shape, read_load
from kvpush_capacity.trial import draw_trial, least_seconds
from kvpush_lab import paths
from kvpush_lab.errors import LabError
from kvpush_lab.hardware.fit import fits_cache, mean_tpot, read_runs
from kvpush_lab.hardware.profiles import DEPLOYMENTS, Profile
from kvpush_lab.processes import run
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import KVPUSH

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
)
CONFIGS: dict[Profile, dict[str, Any]] = {
    Profile.SMALL: dict(zip(SIZES, (64, 5120, 64, 8, 128, 25600), strict=True)) | {"max_position_embeddings": 40960},
    Profile.LARGE: dict(zip(SIZES, (80, 8192, 64, 8, 128, 28672), strict=True))
    | {"max_position_embeddings": 131072, "quantization_config": {"quant_method": "fp8"}},
    Profile.MOE: dict(zip(SIZES, (36, 2880, 64, 8, 64, 2880), strict=True))
    | {"max_position_embeddings": 131072, "quantization_config": {"quant_method": "mxfp4"}}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "layer_types": ["full_attention", "sliding_attention"] * 18},
}
RATES = {Shape.CHAT: 420, Shape.CODE: 155, Shape.AGENTS: 45}  # for which the 70B needs about 64 engines
USUAL_LINES = 10_000
INVARIANTS = {"fewest_engines": (">=", 56)}
TARGETS = {"slowest_seconds": ("<=", 60), "worst_met_at_full_size": (">=", 0.9), "ten_times_the_trace": ("<=", 13)}


def sizing(runs: Path | None) -> Verdict:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps(CONFIGS[Profile.LARGE]))
        rows = {str(shape): _size(folder, shape) for shape in Shape}
        figures: dict[str, object] = {
            **rows,
            "fewest_engines": min(each["engines"] for each in rows.values()),
            "slowest_seconds": max(each["seconds"] for each in rows.values()),
            "worst_met_at_full_size": min(each["met_at_full_size"] for each in rows.values()),
            "ten_times_the_trace": round(max(_read_ratio(folder, is_log) for is_log in (False, True)), 1),
        }
    return Verdict(figures | (_estimates_errors(runs) if runs else {}), INVARIANTS, TARGETS)


def _size(folder: Path, shape: Shape) -> dict[str, float]:
    command = KVPUSH, "size", "-f", paths.CHECKOUT / "examples" / "smallest.yaml", f"--model={folder}", "-o", "json"
    with step(f"Size {RATES[shape]} requests a second of {shape}"):
        began = time.monotonic()
        advice = json.loads(run(*command, f"--load={shape}", f"--rate={RATES[shape]}"))
        seconds, roles = time.monotonic() - began, [advice["layouts"][0][role] for role in ("prefill", "decode")]
    console.print(advice["verdict"], markup=False)
    model, objectives = (
        read_shape(CONFIGS[Profile.LARGE], None, False),
        Objectives(*(it / 1e3 for it in advice["objectives"].values())),
    )
    prefill, decode = (estimate(model, H200, each["tensor"], Flags()) for each in roles)
    with step("Simulate that whole fleet"):
        load, routers = (
            read_load(shape).within(decode.most_tokens),
            advice["resource"]["spec"].get("router", {}).get("replicas", 2),
        )
        trial = draw_trial(load, objectives, RATES[shape], max(60, least_seconds(load, objectives)), seed=99)
        fleet = Fleet(System(roles[0]["replicas"], roles[1]["replicas"], objectives, routers), decode, 1, prefill)
        engines, served = sum(each["replicas"] for each in roles), [Served()] * len(trial.requests)
        fleet.replay(trial.history_for(engines), lambda *_: None)
        fleet.replay(trial.requests, served.__setitem__, trial.seconds)
    met = fmean(objectives.are_met(served[place]) for place in trial.counted)
    return {"engines": engines, "seconds": round(seconds), "met_at_full_size": round(met, 3)}


def _read_ratio(folder: Path, is_log: bool) -> float:
    """In the log, sessions of 20 turns share a system prompt."""

    def line(number: int) -> str:
        at, tokens = datetime.fromtimestamp(number, UTC).isoformat(), 3000 + 500 * (number % 20)
        if not is_log:
            return f"{at},{tokens},50"
        fields = {"prompt_tokens": tokens, "completion_tokens": 50, "repeated_tokens": tokens - 500, "prefix": "a"}
        return json.dumps({"time": at, "message": "request", "conversation": str(number // 20), **fields})

    def seconds(lines: int) -> float:
        text = "\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens" * (not is_log), *map(line, range(lines))])
        (path := folder / "trace.gz").write_bytes(gzip.compress(text.encode(), 1))
        began = time.process_time()
        read_load(str(path))
        return time.process_time() - began

    return seconds(10 * USUAL_LINES) / fmean(seconds(USUAL_LINES) for _ in range(3))


def _estimates_errors(path: Path) -> dict[str, float]:
    """Returns the mean error of TPOT for each model and GPU, over all tensor sizes."""
    figures = {}
    for profile, gpu in ((profile, gpu) for profile in Profile for gpu in (H100, H200)):
        errors = []
        for tensor in (1, 2, 4, 8):
            try:
                runs = read_runs(path, replace(DEPLOYMENTS[profile], gpu=gpu, gpus=tensor))
            except LabError:  # it has too few of these
                continue
            hardware = estimate(read_shape(CONFIGS[profile], None, False), gpu, tensor, Flags())
            errors += [
                abs(mean_tpot(hardware.step, it) / it.tpot_seconds - 1) for it in runs if fits_cache(it, hardware)
            ]
        if errors:
            figures[f"estimate_error_{profile}_{gpu.name[:4]}"] = round(fmean(errors), 3)
    if not figures:
        raise LabError(f"{path} has no runs of these models in the format of AIConfigurator's silicon_sample.csv")
    return figures
