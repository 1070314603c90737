"""The kvpush-lab command."""

import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kvpush_capacity.errors import CapacityError
from kvpush_cli.exits import fail
from kvpush_connector.contract import Connector, Role
from kvpush_lab import paths
from kvpush_lab.bench import Part
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.gpu.machine import Device
from kvpush_lab.scenarios.commands import scenario
from kvpush_operator.api.profiles import Backend

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(scenario, name="scenario")


@app.callback()
def lab() -> None:
    """A local Kubernetes cluster and GPU-free vLLM, for trying and testing kvpush."""


@app.command()
def demo(keep: Annotated[bool, Option("--keep", help="Leave the cluster up, to explore.")] = False) -> None:
    """Install kvpush into the local cluster, and stream a real model's answer through it."""
    from kvpush_lab.demo import run_demo

    run_demo(keep)


@app.command()
def fetch() -> None:
    """Download and build now what the other commands would on first use."""
    from kvpush_lab.cluster.lifecycle import fetch_cluster
    from kvpush_lab.fetch.gpu import fetch_triton

    fetch_cluster()
    fetch_triton()


@app.command()
def up(
    small_nodes: Annotated[
        bool, Option("--small-nodes", help="Add four nodes of one GPU, for engines that span nodes.")
    ] = False,
) -> None:
    """Start the local cluster, with the lab's models on a claim named `models`. Needs root."""
    from kvpush_lab.cluster.lifecycle import Cluster
    from kvpush_lab.deploy import add_models_claim

    cluster = Cluster(has_small_nodes=small_nodes)
    cluster.up(outlive_us=True)
    with cluster.network():
        add_models_claim(cluster.kubectl)


@app.command()
def down() -> None:
    """Remove the local cluster, and everything in it."""
    from kvpush_lab.cluster.lifecycle import Cluster

    Cluster().down()


@app.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def exec_(command: Annotated[list[str], Argument(metavar="-- COMMAND...")]) -> None:
    """Run a command in the cluster's network, with kubectl and helm pointed at it."""
    from kvpush_lab.cluster.lifecycle import Cluster

    cluster = Cluster()
    path = os.pathsep.join([str(paths.KUBERNETES / "bin"), f"{sys.prefix}/bin", os.environ.get("PATH", os.defpath)])
    env = os.environ | {"KUBECONFIG": str(cluster.kubectl.kubeconfig), "PATH": path, "no_proxy": "*", "NO_PROXY": "*"}
    with cluster.network():
        try:
            os.execvpe(command[0], command, env)
        except OSError as error:
            raise LabError(f"cannot run {command[0]}: {error.strerror}") from error


@app.command()
def serve(
    model: Model = Model.REAL,
    prefill: Annotated[int, Option(min=0, max=8, help="How many prefill engines.")] = 1,
    decode: Annotated[int, Option(min=0, max=8, help="How many decode engines.")] = 1,
    connector: Connector = Connector.KV_PUSH,
    backend: Annotated[Backend | None, Option(help="NIXL's. The default is LIBFABRIC, where it can run.")] = None,
    min_remote_prefill_tokens: Annotated[int | None, Option(min=0, help="The router's setting.")] = None,
    engine_arg: Annotated[list[str] | None, Option(help="One more flag for every engine. Repeatable.")] = None,
    router_arg: Annotated[list[str] | None, Option(help="One more flag for the router. Repeatable.")] = None,
) -> None:
    """Run engines and a router as plain processes on loopback, until SIGTERM. Prints one JSON line when ready."""
    from kvpush_lab.progress import step
    from kvpush_lab.stack import process_stack

    if not prefill + decode:
        raise LabError("there must be at least one engine")
    flags = router_arg or []
    if min_remote_prefill_tokens is not None:
        flags.append(f"--min-remote-prefill-tokens={min_remote_prefill_tokens}")
    with process_stack(backend) as stack:
        with step(f"Start {prefill} prefill and {decode} decode engines; logs are in {stack.folder}"):
            for role in [Role.PREFILL] * prefill + [Role.DECODE] * decode:
                stack.start_engine(role, model, connector, engine_arg or ())
            stack.wait_for_engines()
            router = stack.start_router(f"--connector={connector}", *flags)
        engines = {role: [{"url": e.url, "pid": e.daemon.pid} for e in stack.engines[role]] for role in Role}
        print(json.dumps({"router": router.url, **engines}), flush=True)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))  # from here on, that is how it is meant to end
        signal.pause()


@app.command()
def bench(
    only: Annotated[list[Part] | None, Option(help="Run only this part. Repeatable.")] = None,
    repeats: Annotated[int, Option(min=1, max=20)] = 3,
    output: Annotated[Path, Option(help="A folder for the JSON, the table and the plots.")] = paths.LAB / "bench",
    trace: Annotated[
        Path | None, Option(help="Replay only this file: Azure's .csv, or Mooncake's .jsonl. The default is synthetic.")
    ] = None,
    skip: Annotated[int, Option(min=0, help="The trace's requests to leave out.")] = 0,
    requests: Annotated[int, Option(min=2, max=10_000, help="How many of them to replay.")] = 110,
    rate: Annotated[float, Option(min=0.01, max=100, help="Their mean number in a second.")] = 1.5,
    engines: Annotated[int, Option(min=2, max=5, help="How many each system has for the trace.")] = 2,
    ttft_objective_ms: Annotated[int, Option(min=1)] = 2000,
    tpot_objective_ms: Annotated[int, Option(min=1)] = 40,
) -> None:
    """Compare kvpush with pull, stock push and unsplit engines, on paced engines and the same prompts."""
    from kvpush_capacity.goodput import Objectives
    from kvpush_capacity.traces.synthetic import Workload
    from kvpush_lab.bench.run import run_bench
    from kvpush_lab.bench.trace_bench import bench_trace
    from kvpush_lab.traces.cuts import fitted, some_requests

    parts = only or ([] if trace else list(Part))
    replayed = fitted(some_requests(trace, Workload.CODE, skip, requests), rate)  # first, in case the file is bad
    if others := [part for part in parts if part is not Part.TRACE]:
        run_bench(others, repeats, output)
    if trace or Part.TRACE in parts:
        bench_trace(replayed, engines, Objectives(ttft_objective_ms / 1e3, tpot_objective_ms / 1e3), output)


@app.command()
def check_vllm(
    vllm: Annotated[str, Argument(help="A version, such as 0.36.0, or the path of a wheel.")],
    engines: Annotated[bool, Option(help="If the names are as expected, also run the engine tests on it.")] = True,
) -> None:
    """Report what a vLLM would break in kvpush. It exits 1 if it finds anything."""
    from kvpush_lab.check_vllm import check_vllm

    if not check_vllm(vllm, engines):
        raise typer.Exit(1)


@app.command()
def qualify(
    only: Annotated[str, Option(help="Run only the shards whose names match this regular expression.")] = "",
    data: Annotated[
        Path | None, Option(help="A folder with the public traces, for the scenarios that use them.")
    ] = None,
    again: Annotated[bool, Option("--again", help="Also run those that have passed on this code.")] = False,
    show: Annotated[bool, Option("--list", help="Run nothing, and show each shard's last result.")] = False,
) -> None:
    """Run every long test and scenario, as shards. A later run goes on with those that have not passed."""
    from kvpush_lab.qualify import qualify

    try:
        pattern = re.compile(only)
    except re.error as error:
        raise typer.BadParameter(str(error), param_hint="--only") from error
    if not qualify(pattern, data, again, show):
        raise typer.Exit(1)


@app.command("test-gpu")
def test_gpu(
    device: Annotated[Device, Option(help="`interpreter` needs no GPU.")] = Device.CUDA,
    only: Annotated[str, Option(help="Run only the tests that match this, as with pytest's -k.")] = "",
    output: Annotated[Path, Option(help="Where to save the report.")] = paths.LAB / "gpu-report.txt",
) -> None:
    """Check that split answers equal unsplit ones on this machine's NVIDIA GPU, and print a report to send us."""
    from kvpush_lab.gpu.report import run_tests

    if not run_tests(device, output, only):
        raise typer.Exit(1)


def main() -> None:
    if not paths.CHART.exists():
        fail("kvpush-lab runs from a checkout of kvpush: use `make setup` there, then .venv/bin/kvpush-lab")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # so that every clean-up runs
    try:
        app()
    except (LabError, CapacityError) as error:
        fail(str(error))
