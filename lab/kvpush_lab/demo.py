"""`make demo`: one resource becomes a cluster that pushes KV and answers."""

import subprocess
from collections.abc import Mapping
from functools import partial

import yaml
from rich.console import Console
from rich.table import Table

from kvpush_cli.render import PlainDumper
from kvpush_connector.contract import IDENTITY_ROUTE, PUSH_BYTES_METRIC, PUSH_SECONDS_METRIC, Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.cluster.lifecycle import Cluster
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.stack import KVPUSH, process_stack

NAME = "demo"
QUESTION = "In two sentences, why is the sky blue?"


def run_demo(keep: bool) -> None:
    cluster = Cluster()
    was_up = cluster.hub_pid is not None
    try:
        if not was_up:
            cluster.up(outlive_us=keep)
    except LabError as error:
        console.print(f"Real nodes cannot start here: {error}", markup=False)
        console.print("The demo goes on with the engines and the router as plain processes.")
        _as_processes()
        return
    try:
        with cluster.network():
            _on_kubernetes(cluster.kubectl)
    finally:
        if keep or was_up:
            print("\nThe cluster is still up. Explore it, and remove it, with:")
            print("  .venv/bin/kvpush-lab exec -- kubectl get pods -o wide\n  .venv/bin/kvpush-lab down")
        else:
            with step("Remove the cluster"):
                cluster.down()


def _on_kubernetes(kubectl: Kubectl) -> None:
    with step("Install the Helm chart"):
        deploy.install_chart(kubectl, "--wait", "--timeout=90s")
    # Each engine takes a whole node, so that the KV cache has to cross between two. Only one zone has two.
    whole_node = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
    settings = {"placement": {"zone": "us-west-2a"}, "router": {"minRemotePrefillTokens": 0}}
    resource = deploy.lab_resource(NAME, Model.REAL, prefill=whole_node, decode=whole_node, **settings)
    with step("Apply a DisaggregatedInference"):
        deploy.add_models_claim(kubectl)
        kubectl.apply(resource)
    print("\n" + yaml.dump(resource, Dumper=PlainDumper, sort_keys=False, default_flow_style=None), flush=True)
    with step("Wait for the engines to load the model"):
        deploy.wait_until_settled(kubectl, NAME)
        deploy.wait_for_routers(kubectl, NAME)
    print(f"\n$ kubectl get di\n{kubectl('get', 'di')}")
    columns = "custom-columns=NAME:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName"
    print(f"$ kubectl get pods\n{kubectl('get', 'pods', '-o', columns)}")
    _ask_and_report(deploy.service_url(kubectl, NAME), deploy.pod_urls(kubectl, NAME, Role.PREFILL))
    _verify(NAME, env=kubectl.environment())


def _as_processes() -> None:
    with process_stack() as stack:
        with step("Start a prefill engine, a decode engine and a router"):
            prefill = stack.start_engine(Role.PREFILL, Model.REAL)
            decode = stack.start_engine(Role.DECODE, Model.REAL)
            stack.wait_for_engines()
            router = stack.start_router("--min-remote-prefill-tokens=0")
        _ask_and_report(router.url, {prefill.name: prefill.url})
        _verify(f"--prefill={prefill.url}", f"--decode={decode.url}")


def _ask_and_report(router_url: str, prefill_urls: Mapping[str, str]) -> None:
    messages = [{"role": "user", "content": QUESTION}]
    body = {"model": Model.REAL.served_name, "messages": messages, "stream": True, "temperature": 0, "max_tokens": 80}
    print(f"> {QUESTION}", flush=True)
    with client.request(f"{router_url}/v1/chat/completions", body) as response:
        for event in client.events(response):
            if "error" in event:
                raise LabError(f"the answer broke off: {event['error']['message']}")
            print(event["choices"][0]["delta"].get("content") or "", end="", flush=True)
    print("\n")
    if (served := response.headers["X-KVPush-Served"]) != "split":
        raise LabError(f"the answer's KV cache was not pushed: {served}")

    table = Table(
        "prefill", "decode", "vLLM", "backend", "pushes", "mean latency", "KV pushed", box=None, pad_edge=False
    )
    for name, url in prefill_urls.items():
        scrape = wait_until(partial(_with_pushes, url), f"{name} to count its push")
        backend = client.request_json(url + IDENTITY_ROUTE)["backend"]
        version = client.request_json(f"{url}/version")["version"]
        for peer in sorted(scrape.values_of(f"{PUSH_SECONDS_METRIC}_count", "peer")):
            count, seconds = (scrape.total(f"{PUSH_SECONDS_METRIC}_{part}", peer=peer) for part in ("count", "sum"))
            size = scrape.total(f"{PUSH_BYTES_METRIC}_total", peer=peer)
            figures = f"{count:.0f}", f"{seconds / count * 1e3:.1f} ms", f"{size / 2**20:.1f} MiB"
            table.add_row(name, peer, version, backend, *figures)
    Console(width=120).print(table)
    print("(NIXL over TCP, on this machine's CPU. The counts include each router's two warm-up pushes.)", flush=True)


def _verify(*arguments: str, env: Mapping[str, str] | None = None) -> None:
    print(f"\n$ kvpush verify {' '.join(arguments)}", flush=True)
    if subprocess.run([KVPUSH, "verify", *arguments], env=env, check=False).returncode:
        raise LabError("kvpush verify did not pass")


def _with_pushes(prefill_url: str) -> client.Scrape | None:
    scrape = client.Scrape(prefill_url)
    return scrape if scrape.total(f"{PUSH_SECONDS_METRIC}_count") else None
