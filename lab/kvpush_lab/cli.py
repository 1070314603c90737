"""The kvpush-lab command."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kvpush_cli.exits import fail
from kvpush_connector.contract import Connector, Role
from kvpush_lab import paths
from kvpush_lab.bench import Part
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_operator.api.profiles import Backend

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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

    fetch_cluster()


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
    from kvpush_lab.bench.run import run_bench
    from kvpush_lab.bench.trace_bench import bench_trace
    from kvpush_lab.goodput import Objectives
    from kvpush_lab.traces import Workload, fitted, some_requests

    parts = only or ([] if trace else list(Part))
    replayed = fitted(some_requests(trace, Workload.CODE, skip, requests), rate)  # first, in case the file is bad
    if others := [part for part in parts if part is not Part.TRACE]:
        run_bench(others, repeats, output)
    if trace or Part.TRACE in parts:
        bench_trace(replayed, engines, Objectives(ttft_objective_ms / 1e3, tpot_objective_ms / 1e3), output)


scenario = typer.Typer(
    no_args_is_help=True, help="Run one story. Its last line is JSON; it exits 1 if a promise broke."
)
app.add_typer(scenario, name="scenario")


@scenario.command()
def chaos(connector: Connector = Connector.KV_PUSH) -> None:
    """Kill, hang, drain and cut off the engines of a 2P2D deployment, singly and in pairs, under checked load."""
    from kvpush_lab.scenarios.chaos import chaos
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = chaos(kubectl, connector)
    verdict.announce()


@scenario.command()
def slow_link(
    repeats: Annotated[int, Option(min=1, max=20, help="How many times. Each figure is the worst of them.")] = 1,
    busy: Annotated[bool, Option("--busy", help="Keep half of the CPU busy with other work.")] = False,
    plot: Annotated[Path | None, Option(help="Write each request's time to this image.")] = None,
    samples: Annotated[Path | None, Option(help="Write the pushes of each second to this CSV file.")] = None,
) -> None:
    """Slow one pair of a 2P2D deployment under steady load, then heal it, then cut it."""
    from kvpush_lab.scenarios.slow_link import slow_link
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = slow_link(kubectl, repeats, busy, plot, samples)
    verdict.announce()


@scenario.command()
def bad_peer() -> None:
    """Time pushes to one decode engine while the other is frozen, cut off or killed; then fail 50 writes."""
    from kvpush_lab.scenarios.bad_peer import bad_peer
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = bad_peer(kubectl)
    verdict.announce()


@scenario.command()
def long_prompt() -> None:
    """Send 32k tokens over a link that needs 30 s, and a prompt whose prefill steps take 10 s each."""
    from kvpush_lab.scenarios.long_prompt import long_prompt
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = long_prompt(kubectl)
    verdict.announce()


@scenario.command()
def rollout() -> None:
    """Upgrade a deployment from the first release, then edit, scale, drain and move it, under checked load."""
    from kvpush_lab.releases import RELEASES
    from kvpush_lab.scenarios.rollout import rollout
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster(RELEASES[0]) as kubectl:
        verdict = rollout(kubectl)
    verdict.announce()


@scenario.command()
def node_loss() -> None:
    """Unplug the node of a whole deployment, then one during a stuck rollout, then cut off only the kubelets."""
    from kvpush_lab.scenarios.node_loss import node_loss
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = node_loss(kubectl)
    verdict.announce()


@scenario.command()
def wide() -> None:
    """Serve data-parallel, tensor-parallel and pipelined engines that span nodes, then kill pods and roll them."""
    from kvpush_lab.scenarios.stage import lab_cluster
    from kvpush_lab.scenarios.wide import wide

    with lab_cluster(has_small_nodes=True) as kubectl:
        verdict = wide(kubectl)
    verdict.announce()


@scenario.command()
def shifting_load(
    chat: Annotated[Path | None, Option(help="A trace of chat. The default is synthetic.")] = None,
    code: Annotated[Path | None, Option(help="A trace of code completion. Likewise.")] = None,
    skip: Annotated[int, Option(min=0, help="The requests of each trace to leave out.")] = 0,
    requests: Annotated[int, Option(min=10, max=5000, help="In each of the three phases.")] = 150,
    rate: Annotated[float | None, Option(min=0.1, max=100, help="The default is found by simulation.")] = None,
) -> None:
    """Serve chat, code and chat again on four engines, against each fixed split and unsplit. Needs no cluster."""
    from kvpush_lab.scenarios.shifting_load import shifting_load
    from kvpush_lab.traces import Workload, some_requests

    chats = some_requests(chat, Workload.CHAT, skip, 2 * requests)
    shifting_load(chats, some_requests(code, Workload.CODE, skip, requests), rate).announce()


@scenario.command()
def gitops() -> None:
    """Let Argo CD install the chart and a model from Git, then roll, revert, suspend and prune the model."""
    from kvpush_lab.scenarios.gitops import gitops

    gitops().announce()


@scenario.command()
def fleet(
    with_controllers: Annotated[bool, Option(help="Also run Kubernetes' controllers, which make the pods.")] = False,
) -> None:
    """Give the operator 50 resources, then 500, on a real API server. Needs no root."""
    from kvpush_lab.scenarios.fleet import fleet

    fleet(with_controllers).announce()


@scenario.command()
def flood() -> None:
    """Flood a router that has 1 GiB with costly bodies and stalled clients. Uses mock engines, and needs root."""
    from kvpush_lab.scenarios.flood import flood

    flood().announce()


@scenario.command()
def large_fleet() -> None:
    """Compare a router's cost at 256 by 256 mock engines with its cost at 2 by 2. Needs no cluster."""
    from kvpush_lab.scenarios.large_fleet import large_fleet

    large_fleet().announce()


@scenario.command()
def pairing_at_scale(
    seeds: Annotated[int, Option(min=1, max=100, help="How many fleets of each size. Each figure is the worst.")] = 20,
) -> None:
    """Simulate the estimator, the planner and the router's scheduler at up to 256 by 256 engines. Needs no cluster."""
    from kvpush_lab.scenarios.pairing_at_scale import pairing_at_scale

    pairing_at_scale(seeds).announce()


def main() -> None:
    if not paths.CHART.exists():
        fail("kvpush-lab runs from a checkout of kvpush: use `make setup` there, then .venv/bin/kvpush-lab")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # so that every clean-up runs
    try:
        app()
    except LabError as error:
        fail(str(error))
