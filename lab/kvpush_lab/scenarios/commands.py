"""The `kvpush-lab scenario` commands. Each imports its story only when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kvpush_connector.contract import Connector
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.traces.loads import Files, Load

Chat = Annotated[Path | None, Option(help="A trace of chat. The default is synthetic.")]
Code = Annotated[Path | None, Option(help="A trace of code completion. Likewise.")]
Agents = Annotated[Path | None, Option(help="Agents' sessions, in a folder or a tar archive. Likewise.")]
Skip = Annotated[int, Option(min=0, help="The requests of each trace to leave out.")]

scenario = typer.Typer(
    no_args_is_help=True, help="Run one story. Its last line is JSON; it exits 1 if an invariant broke."
)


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
def fabric(
    block_size: Annotated[int | None, Option(min=16, max=256, help="In tokens. The default is vLLM's.")] = None,
) -> None:
    """Run the real writer against a model of EFA, with big models' KV in a fragmented cache. Needs no cluster."""
    from kvpush_lab.scenarios.fabric import fabric

    fabric(block_size).announce()


@scenario.command()
def router_cost(rounds: Annotated[int, Option(min=1, help="Each figure is their median.")] = 5) -> None:
    """Measure the router's CPU for a request, an event and a long chat, against vllm-router's. Needs no cluster."""
    from kvpush_lab.scenarios.router_cost import router_cost

    router_cost(rounds).announce()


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
def bad_revisions() -> None:
    """Apply revisions that are mistyped, wrong or slow, and five good ones, under checked load. Nobody reverts any."""
    from kvpush_lab.cluster.images import UNQUALIFIED_VERSION
    from kvpush_lab.fetch.engine import fetch_engine, vllm_overlay
    from kvpush_lab.scenarios.bad_revisions import bad_revisions
    from kvpush_lab.scenarios.stage import lab_cluster

    fetch_engine()
    vllm_overlay(UNQUALIFIED_VERSION)  # first, since the cluster's network has no way out
    with lab_cluster() as kubectl:
        verdict = bad_revisions(kubectl)
    verdict.announce()


@scenario.command()
def peer_start() -> None:
    """Start engines from their peers' files beside a slow hub, while a peer is killed, and from corrupt peers."""
    from kvpush_lab.scenarios.peer_start import peer_start
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = peer_start(kubectl)
    verdict.announce()


@scenario.command()
def adapters() -> None:
    """Add, replace and remove a LoRA adapter under checked load, beside bad ones, while engines are killed."""
    from kvpush_lab.scenarios.adapters import adapters
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = adapters(kubectl)
    verdict.announce()


@scenario.command()
def day_two(rolls: Annotated[int, Option(min=1, max=50, help="How many rollouts.")] = 10) -> None:
    """Roll, stop, scale and crash a deployment that names no zone and no commit, beside hostile resources."""
    from kvpush_lab.scenarios.day_two import day_two
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = day_two(kubectl, rolls)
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
def profiles(runs: Annotated[Path, Option(help="AIConfigurator's silicon_sample.csv, or a part of it.")]) -> None:
    """Fit the hardware profiles to measured runs, and check them on the runs that each fit has not seen."""
    from kvpush_lab.scenarios.profiles import profiles

    profiles(runs).announce()


@scenario.command()
def never_worse(
    engines: Annotated[list[int] | None, Option(min=2, help="Use only fleets of this size. Repeatable.")] = None,
    profile: Annotated[list[Profile] | None, Option(help="Use only this hardware. Repeatable.")] = None,
    load: Annotated[list[Load] | None, Option(help="Use only this load. Repeatable.")] = None,
    chat: Chat = None,
    code: Code = None,
    agents: Agents = None,
) -> None:
    """Simulate five loads on 2, 8 and 64 engines of each hardware, against the best unsplit. Needs no cluster."""
    from kvpush_lab.scenarios.never_worse import FLEETS, never_worse

    never_worse(load or list(Load), profile or list(Profile), engines or FLEETS, Files(chat, code, agents)).announce()


@scenario.command()
def never_worse_real(chat: Chat = None, code: Code = None) -> None:
    """Serve two of those cells on real engines: code at 1P1D, and chat at 2P2D. Needs no cluster."""
    from kvpush_lab.scenarios.never_worse_real import never_worse_real

    never_worse_real(Files(chat, code, None)).announce()


@scenario.command("agents")
def agents_command(agents: Agents = None) -> None:
    """Replay agents' sessions on four real engines whose caches are nearly full, and drain one. Needs no cluster."""
    from kvpush_lab.scenarios.agent_sessions import agent_sessions

    agent_sessions(agents).announce()


@scenario.command()
def simulator(chat: Chat = None, agents: Agents = None) -> None:
    """Check the simulator against real vLLM, paced to the 70B's profile in slow motion. Needs no cluster."""
    from kvpush_lab.scenarios.simulator import simulator

    simulator(chat, agents).announce()


@scenario.command()
def advice(
    chat: Chat = None, repeats: Annotated[int, Option(min=1, max=10, help="Of each search for a rate.")] = 2
) -> None:
    """Run `kvpush bench` and `kvpush size` on real pods, and check their figures with the lab's own client."""
    from kvpush_lab.scenarios.advice import advice, save_trace
    from kvpush_lab.scenarios.stage import lab_cluster

    trace = save_trace(chat)
    with lab_cluster() as kubectl:
        verdict = advice(kubectl, trace, repeats)
    verdict.announce()


@scenario.command()
def sizing(runs: Annotated[Path | None, Option(help="As for `profiles`, to check the estimates.")] = None) -> None:
    """Time `kvpush size` for about 64 engines, and simulate each fleet that it recommends. Needs no cluster."""
    from kvpush_lab.scenarios.sizing import sizing

    sizing(runs).announce()


@scenario.command()
def tenants(
    seconds: Annotated[int, Option(min=30, max=110, help="Of each run.")] = 80,
    objectives: Annotated[bool, Option("--objectives", help="Give the routers objectives too.")] = False,
) -> None:
    """Flood four engines as one tenant, beside a quiet one, and rotate their keys meanwhile. Needs no cluster."""
    from kvpush_lab.scenarios.tenants import tenants

    tenants(seconds, objectives).announce()


@scenario.command()
def quotas() -> None:
    """Flood one router and both as tenants that have quotas, with the autoscaler on, and kill a router."""
    from kvpush_lab.scenarios.quotas import quotas
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = quotas(kubectl)
    verdict.announce()


@scenario.command()
def gateway() -> None:
    """Run the examples of several models and of two zones through Traefik, with OpenAI's client."""
    from kvpush_lab.fetch.conda import fetch_traefik
    from kvpush_lab.scenarios.gateway import gateway
    from kvpush_lab.scenarios.stage import lab_cluster

    program = fetch_traefik()  # first, since the cluster's network has no way out
    with lab_cluster() as kubectl:
        verdict = gateway(kubectl, program)
    verdict.announce()


@scenario.command()
def neighbours() -> None:
    """Send costly requests as one tenant beside two others, while prefill is frozen and thawed. Needs no cluster."""
    from kvpush_lab.scenarios.neighbours import neighbours

    neighbours().announce()


@scenario.command()
def slow_request() -> None:
    """Slow a request by the queue, by prefill and by a link, and check which stage its log line names."""
    from kvpush_lab.scenarios.slow_request import slow_request
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = slow_request(kubectl)
    verdict.announce()


@scenario.command()
def autoscale() -> None:
    """Let the autoscaler take real pods up, down, to zero and back under checked load, then hand a role to an HPA."""
    from kvpush_lab.scenarios.autoscale import autoscale
    from kvpush_lab.scenarios.stage import lab_cluster

    with lab_cluster() as kubectl:
        verdict = autoscale(kubectl)
    verdict.announce()


@scenario.command()
def day(
    engines: Annotated[int, Option(min=16, max=256, help="About how many the day's peak needs.")] = 16,
    hours: Annotated[float, Option(min=0.5, max=24, help="The day's length. A short one is harder to follow.")] = 2,
    chat: Chat = None,
    code: Code = None,
    skip: Skip = 0,
    seed: int = 1,
) -> None:
    """Simulate the router's scheduler and the autoscaler over a day-shaped load. Needs no cluster."""
    from kvpush_capacity.traces.synthetic import Workload
    from kvpush_lab.scenarios.day import day
    from kvpush_lab.traces.cuts import fitted, some_requests

    parts = some_requests(chat, Workload.CHAT, skip, 2000), some_requests(code, Workload.CODE, skip, 1000)
    day([request for part in parts for request in fitted(part, 1)], engines, hours, seed).announce()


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


@scenario.command()
def fast_links(
    seeds: Annotated[int, Option(min=1, max=100, help="How many fleets of each kind. Each figure is the worst.")] = 20,
) -> None:
    """Simulate a link that turns three times as slow, at EFA's speed and under 200 streams. Needs no cluster."""
    from kvpush_lab.scenarios.fast_links import fast_links

    fast_links(seeds).announce()
