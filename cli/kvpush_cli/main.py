"""Declares the command's options. Each subcommand's work is in a module of its own."""

import os
import signal
import socket
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kvpush_cli.exits import explain, fail
from kvpush_common.logs import configure_logging
from kvpush_common.router_contract import API_KEY_VARIABLE
from kvpush_connector.contract import Connector
from kvpush_connector.internal_key import KEY_FILE_VARIABLE
from kvpush_operator.api.profiles import ProfileName
from kvpush_router.settings import FallbackPolicy, Roles, Settings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

LOCAL_IMAGE = f"localhost/kvpush:{version('kvpush')}"
Name = Annotated[str, Argument(help="A DisaggregatedInference.")]
Namespace = Annotated[str | None, Option("--namespace", "-n", help="The default is the kubeconfig's.")]
Image = Annotated[str, Option(envvar="KVPUSH_IMAGE", help="The kvpush image, for routers and the connector.")]
Load = Annotated[
    str, Option(help="chat, code, agents, or a trace: Azure's, Mooncake's, kv-cache-tester's, or routers' log lines.")
]
TtftObjective = Annotated[
    int | None,
    Option(
        min=1,
        max=3_600_000,
        help="For a first token. The default is the resource's, or 2000, or 10000 for long prompts.",
    ),
]
TpotObjective = Annotated[
    int | None, Option(min=1, max=60_000, help="For each further token. The default is the resource's, or 40.")
]


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


class YamlOrJson(StrEnum):
    YAML = "yaml"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvpush {version('kvpush')}")
        raise typer.Exit


@app.callback()
def kvpush(
    _: Annotated[bool, Option("--version", help="Show the version.", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Prefill/decode vLLM serving on Kubernetes, with the KV cache pushed."""


@app.command()
def render(
    filename: Annotated[
        list[str],
        Option("--filename", "-f", help="YAML or JSON, or a folder of it; - reads standard input. Repeatable."),
    ],
    image: Image = LOCAL_IMAGE,
    recursive: Annotated[bool, Option("--recursive", "-R", help="Also read the folders within a folder.")] = False,
) -> None:
    """Check a DisaggregatedInference with no cluster, and print what it becomes."""
    from kvpush_cli.render import render_files

    print(render_files(filename, recursive, image), end="")


@app.command()
def operator(
    image: Image = LOCAL_IMAGE,
    namespace: Annotated[list[str] | None, Option(help="Watch only this namespace. Repeatable.")] = None,
    image_pull_secret: Annotated[
        list[str] | None, Option(help="A Secret in each resource's namespace that can pull the image. Repeatable.")
    ] = None,
    own_namespace: Annotated[
        str | None, Option(help="Where the operator runs, and keeps its Lease. The default is its login's.")
    ] = None,
    lease: Annotated[str, Option(help="The Lease that replicas share.")] = "kvpush-operator",
    identity: Annotated[
        str | None, Option(help="Its name in the Lease. A restart with the same one leads again at once.")
    ] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Serve /health and /metrics on this port.")] = None,
    log_level: LogLevel = LogLevel.INFO,
) -> None:
    """Run the operator, in a pod or from a kubeconfig."""
    import asyncio

    from kvpush_common.kube import TRANSIENT_ERRORS, KubeError
    from kvpush_operator.runtime import main

    configure_logging(log_level)
    settings = main.Settings(
        image=image,
        pull_secrets=tuple(image_pull_secret or ()),
        namespaces=namespace or (),
        own_namespace=own_namespace,
        lease_name=lease,
        identity=identity or f"{socket.gethostname()}.{os.getpid()}",
        port=port,
    )
    try:
        asyncio.run(main.run(settings))
    except TRANSIENT_ERRORS as error:
        if isinstance(error, KubeError) and error.status == 404:
            fail("the DisaggregatedInference CRD is not installed: install the chart, or apply crds/")
        fail(explain(error))


@app.command()
def router(
    prefill: Annotated[list[str] | None, Option(metavar="URL", help="A prefill engine. Repeatable.")] = None,
    decode: Annotated[list[str] | None, Option(metavar="URL", help="A decode engine. Repeatable.")] = None,
    instance: Annotated[str | None, Option(help="Follow this resource's engines, in place of URLs.")] = None,
    namespace: Annotated[str, Option(help="The resource's namespace.")] = "default",
    connector: Annotated[Connector, Option(help="Of engines that kvpush did not launch.")] = Settings.connector,
    host: Annotated[str, Option(help="The address to listen on; empty means all.")] = Settings.host,
    port: Annotated[int, Option(min=1, max=65535)] = Settings.port,
    fallback_policy: Annotated[
        FallbackPolicy, Option(help="When no pair can serve: use one engine, or answer 503.")
    ] = Settings.fallback_policy,
    roles: Annotated[
        Roles,
        Option(help="Any engine may take any part of a request, or prompts stay on prefill and answers on decode."),
    ] = Settings.roles,
    min_remote_prefill_tokens: Annotated[
        int | None,
        Option(min=0, help="If set, it decides: fewer uncached tokens are prefilled on decode; 0 always splits."),
    ] = Settings.min_remote_prefill_tokens,
    max_queued_requests: Annotated[int, Option(min=0, help="More get 429.")] = Settings.max_queued_requests,
    queue_timeout: Annotated[float, Option(min=0, help="Seconds to wait for room.")] = Settings.queue_seconds,
    handoff_timeout: Annotated[
        float, Option(min=0.1, help="Seconds for each stage of a handoff, before scaling to the prompt and the queue.")
    ] = Settings.handoff_seconds,
    probes_per_minute: Annotated[
        float, Option(min=0, help="The budget for re-measuring pairs; 0 also turns warming off.")
    ] = Settings.probes_per_minute,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds to finish on SIGTERM.")] = Settings.drain_seconds,
    ttft_objective_ms: Annotated[
        int | None,
        Option(min=1, help="The objective for a first token."),
    ] = None,
    tpot_objective_ms: Annotated[
        int | None, Option(min=1, help="The objective for each further token, on average.")
    ] = None,
    resume_streams: Annotated[
        bool, Option(help="Go on with a stream on another engine when its own is lost.")
    ] = Settings.resume_streams,
    body_memory_mib: Annotated[
        int, Option(min=128, envvar="KVPUSH_BODY_MEMORY_MIB", help="For all the requests and answers that it holds.")
    ] = Settings.body_memory_mib,
    client_stall_timeout: Annotated[
        float,
        Option(
            min=1,
            envvar="KVPUSH_CLIENT_STALL_TIMEOUT",
            help="Seconds for which a client may stop reading or uploading.",
        ),
    ] = Settings.client_stall_seconds,
    api_key_file: Annotated[
        Path | None,
        Option(dir_okay=False, help="Keys for clients, one a line. A change needs no restart."),
    ] = None,
    tenant_keys: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder of such files, each named after its tenant.")
    ] = None,
    tenant_weight: Annotated[
        list[str] | None, Option(metavar="NAME=WEIGHT", help="A tenant's share. The default is 1. Repeatable.")
    ] = None,
    tenant_tokens_per_minute: Annotated[
        list[str] | None, Option(metavar="NAME=TOKENS", help="A tenant's quota, over all routers. Repeatable.")
    ] = None,
    tenant_max_concurrent_requests: Annotated[
        list[str] | None, Option(metavar="NAME=REQUESTS", help="A tenant's quota, over all routers. Repeatable.")
    ] = None,
    peer: Annotated[
        list[str] | None, Option(metavar="URL", help="Another router, with which it shares the quotas. Repeatable.")
    ] = None,
    isolate_tenant_caches: Annotated[
        bool, Option(help="Keep tenants out of each other's prefix cache.")
    ] = Settings.isolate_tenant_caches,
    tls_cert_file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Serve HTTPS with this chain. A change needs no restart.")
    ] = None,
    tls_key_file: Annotated[Path | None, Option(exists=True, dir_okay=False, help="Its private key.")] = None,
    monitoring_port: Annotated[
        int | None, Option(min=1, max=65535, help="Also serve /health, /ready and /metrics here, as plain HTTP.")
    ] = None,
    internal_key_file: Annotated[
        Path | None, Option(envvar=KEY_FILE_VARIABLE, help="The key that its engines were launched with.")
    ] = None,
    allowed_origin: Annotated[
        list[str] | None,
        Option(help="For CORS: an origin, * for all, or empty for none. Repeatable. The default is as the engines'."),
    ] = None,
    sse_keep_alive_interval: Annotated[
        float | None,
        Option(
            min=0,
            envvar="KVPUSH_SSE_KEEP_ALIVE_INTERVAL",
            help="Seconds of silence after which a stream gets a comment; 0 for none. The default is as the engines'.",
        ),
    ] = None,
    otlp_traces_endpoint: Annotated[
        str | None,
        Option(
            envvar="OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", help="Where to send spans. The default is as the engines'."
        ),
    ] = None,
    log_level: LogLevel = LogLevel.INFO,
) -> None:
    """Run a router. If KVPUSH_API_KEY is set, clients must present it."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # as a container's first process, it would else ignore it
    from kvpush_cli.router import read_by_tenant, read_internal_key, read_quotas, run_router

    settings = Settings(
        host=host,
        port=port,
        connector=connector,
        fallback_policy=fallback_policy,
        roles=roles,
        min_remote_prefill_tokens=min_remote_prefill_tokens,
        api_key=os.environ[API_KEY_VARIABLE].strip() if API_KEY_VARIABLE in os.environ else None,
        max_queued_requests=max_queued_requests,
        queue_seconds=queue_timeout,
        handoff_seconds=handoff_timeout,
        probes_per_minute=probes_per_minute,
        drain_seconds=drain_timeout,
        resume_streams=resume_streams,
        body_memory_mib=body_memory_mib,
        client_stall_seconds=client_stall_timeout,
        ttft_seconds=ttft_objective_ms and ttft_objective_ms / 1e3,
        tpot_seconds=tpot_objective_ms and tpot_objective_ms / 1e3,
        api_key_file=api_key_file,
        tenant_keys_folder=tenant_keys,
        tenant_weights=read_by_tenant("--tenant-weight", tenant_weight),
        tenant_quotas=read_quotas(tenant_tokens_per_minute, tenant_max_concurrent_requests),
        isolate_tenant_caches=isolate_tenant_caches,
        internal_key=read_internal_key(internal_key_file),
        tls_cert_file=tls_cert_file,
        tls_key_file=tls_key_file,
        monitoring_port=monitoring_port,
        allowed_origins=tuple(filter(None, allowed_origin)) if allowed_origin else None,
        keep_alive_seconds=sse_keep_alive_interval,
        traces_endpoint=otlp_traces_endpoint,
    )
    configure_logging(log_level)
    run_router(settings, prefill or [], decode or [], peer or [], namespace, instance)


@app.command()
def model_router(
    model: Annotated[
        list[str],
        Option(metavar="NAME=URL", help="A model, and a Service that has it. Repeatable, also for one model."),
    ],
    host: Annotated[str, Option(help="The address to listen on; empty means all.")] = Settings.host,
    port: Annotated[int, Option(min=1, max=65535)] = Settings.port,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds to finish on SIGTERM.")] = Settings.drain_seconds,
    body_memory_mib: Annotated[
        int, Option(min=128, envvar="KVPUSH_BODY_MEMORY_MIB", help="For all the requests that it holds.")
    ] = Settings.body_memory_mib,
    log_level: LogLevel = LogLevel.INFO,
) -> None:
    """Serve several models, or several zones, at one base URL. Each request goes to the model that it names."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # as a container's first process, it would else ignore it
    from kvpush_cli.router import route_by_model

    configure_logging(log_level)
    route_by_model(Settings(host=host, port=port, drain_seconds=drain_timeout, body_memory_mib=body_memory_mib), model)


@app.command()
def status(
    name: Annotated[str | None, Argument(help="With none, the namespace's resources are listed.")] = None,
    namespace: Namespace = None,
    everywhere: Annotated[bool, Option("--all-namespaces", "-A", help="List those of every namespace.")] = False,
    watch: Annotated[bool, Option("--watch", "-w", help="Show it again whenever it changes.")] = False,
    output: Annotated[Output, Option("--output", "-o")] = Output.TABLE,
) -> None:
    """Show a resource's conditions, requests and restarts, and how each engine and pair is doing."""
    from kvpush_cli.status import show_status

    if watch and not name:
        fail("--watch needs a resource's name")
    if everywhere and name:
        fail("give a resource's name or --all-namespaces, but not both")
    show_status(name, namespace, everywhere, watch, as_json=output is Output.JSON)


rollout = typer.Typer(no_args_is_help=True, help="Follow a resource's rollout, list its revisions, or go back to one.")
app.add_typer(rollout, name="rollout")


@rollout.command("status")
def rollout_status(
    name: Name,
    namespace: Namespace = None,
    watch: Annotated[bool, Option(help="Wait for the end, and show each step.")] = True,
    timeout: Annotated[float | None, Option(min=0, help="Seconds to wait. The default is no limit.")] = None,
) -> None:
    """Wait until the spec is rolled out. It exits 1 if the revision is held back, or is stuck."""
    from kvpush_cli.rollout import show_progress

    show_progress(name, namespace, watch, timeout)


@rollout.command()
def history(
    name: Name,
    namespace: Namespace = None,
    revision: Annotated[int | None, Option(min=1, help="Show what this one asks for.")] = None,
    output: Annotated[Output, Option("--output", "-o")] = Output.TABLE,
) -> None:
    """List the latest revisions, with what each changed and how it fared."""
    from kvpush_cli.rollout import show_history

    show_history(name, namespace, revision, as_json=output is Output.JSON)


@rollout.command()
def undo(
    name: Name,
    namespace: Namespace = None,
    to_revision: Annotated[
        int | None, Option(min=1, help="The default is the last good one before the spec's.")
    ] = None,
) -> None:
    """Put an earlier revision's engines back into the spec. A role keeps its count, unless its engines change size."""
    from kvpush_cli.rollout import undo

    undo(name, namespace, to_revision)


@app.command()
def verify(
    name: Annotated[str | None, Argument(help="A running DisaggregatedInference.")] = None,
    namespace: Namespace = None,
    prefill: Annotated[list[str] | None, Option(metavar="URL", help="In place of a name. Repeatable.")] = None,
    decode: Annotated[list[str] | None, Option(metavar="URL", help="In place of a name. Repeatable.")] = None,
    max_pairs: Annotated[int, Option(min=1, help="With more pairs, a sample of this many is checked.")] = 16,
    max_prompt_tokens: Annotated[int, Option(min=8, help="Edges beyond this length are left out.")] = 20_000,
    timeout: Annotated[float, Option(min=1, max=3600, help="Seconds for each request.")] = 120,
    output: Annotated[Output, Option("--output", "-o")] = Output.TABLE,
) -> None:
    """Check that split answers match unsplit ones, and time each pair. Safe while serving; exits 1 on a fault."""
    from kvpush_cli.engine_urls import engine_urls
    from kvpush_cli.verify.run import Limits, verify_engines, verify_resource

    limits, as_json = Limits(max_pairs, max_prompt_tokens, timeout), output is Output.JSON
    if name and not (prefill or decode):
        verify_resource(name, namespace, limits, as_json)
    elif prefill and decode and not name:
        verify_engines(engine_urls(prefill, decode), limits, as_json)
    else:
        fail("give either a resource's name, or both --prefill and --decode")


@app.command()
def bench(
    name: Annotated[str, Argument(help="A running DisaggregatedInference.")],
    namespace: Namespace = None,
    load: Load = "chat",
    ttft_objective_ms: TtftObjective = None,
    tpot_objective_ms: TpotObjective = None,
    repeats: Annotated[int, Option(min=1, max=20, help="Of each system's search. Their spread shows the noise.")] = 3,
    seconds: Annotated[
        int | None, Option(min=5, max=3600, help="Of each trial. The default is 60, or more for long answers.")
    ] = None,
    clients: Annotated[
        int | None, Option(min=1, max=64, help="Processes that send the load. The default is one for 8 endpoints.")
    ] = None,
    while_serving: Annotated[
        bool, Option("--while-serving", help="Run although it has users. They will be slowed.")
    ] = False,
    page: Annotated[
        Path | None, Option(dir_okay=False, help="For the HTML report. The default is kvpush-bench-NAME-TIME.html.")
    ] = None,
    output: Annotated[Output, Option("--output", "-o")] = Output.TABLE,
) -> None:
    """Measure its engines' highest good rate: as configured, with fixed roles, and unsplit. It edits nothing."""
    from kvpush_cli.bench.run import Options, run_bench

    objectives = ttft_objective_ms, tpot_objective_ms
    options = Options(name, namespace, load, *objectives, repeats, seconds, clients, while_serving)
    run_bench(options, page, prints_json=output is Output.JSON)


@app.command()
def size(
    name: Annotated[
        str | None, Argument(help="A running DisaggregatedInference, whose engines' figures are used.")
    ] = None,
    namespace: Namespace = None,
    filename: Annotated[str | None, Option("--filename", "-f", help="A resource that is not running yet.")] = None,
    model: Annotated[
        str | None,
        Option(help="A hub name, such as Qwen/Qwen3-32B. With a resource, also a folder with its config.json."),
    ] = None,
    profile: Annotated[
        ProfileName | None, Option(help="With --model alone, the kind of node.", show_default="p5en")
    ] = None,
    load: Load = "chat",
    rate: Annotated[
        float | None, Option(help="The peak requests a second. The default is that of a trace's busiest minute.")
    ] = None,
    ttft_objective_ms: TtftObjective = None,
    tpot_objective_ms: TpotObjective = None,
    output: Annotated[YamlOrJson, Option("--output", "-o")] = YamlOrJson.YAML,
) -> None:
    """Print the cheapest counts and tensor sizes that serve a load, as a resource. It only simulates."""
    from kvpush_cli.size.run import Question, run_size

    if (name and filename) or not (name or filename or model):
        fail("give a running resource's name, or a resource's file as -f, or --model")
    if profile and (name or filename):
        fail("--profile is for --model alone, since a resource has its own")
    if rate is not None and not 0.001 <= rate <= 1e6:
        fail("--rate must be between 0.001 and 1,000,000 requests a second")
    objectives = ttft_objective_ms, tpot_objective_ms
    question = Question(name, namespace, filename, model, profile or ProfileName.P5EN, load, rate, *objectives)
    run_size(question, prints_json=output is YamlOrJson.JSON)


@app.command()
def doctor(
    filename: Annotated[
        str | None, Option("--filename", "-f", help="Check the cluster against this resource; - reads standard input.")
    ] = None,
    profile: Annotated[ProfileName, Option(help="With no resource, the nodes to look for.")] = ProfileName.P5EN,
    namespace: Namespace = None,
    output: Annotated[Output, Option("--output", "-o")] = Output.TABLE,
) -> None:
    """Say what the cluster lacks, and how to fix each thing. It only reads, and exits 1 on an error."""
    from kvpush_cli.doctor.report import run_doctor

    run_doctor(filename, profile, namespace, as_json=output is Output.JSON)


@app.command()
def diagnose(
    name: Name,
    namespace: Namespace = None,
    output: Annotated[
        Path | None, Option("--output", "-o", dir_okay=False, help="The default is kvpush-NAME-TIME.tar.gz.")
    ] = None,
) -> None:
    """Write one archive for a bug report. It only reads, and leaves out keys, tokens and prompts."""
    from kvpush_cli.diagnose.archive import write_archive

    write_archive(name, namespace, output)


@app.command(hidden=True)
def bench_agent() -> None:
    """Send the load of `kvpush bench`, from the pod that it makes."""
    from kvpush_capacity.bench.agent import main

    main()


@app.command(hidden=True)
def install_connector(folder: Path) -> None:
    """Copy the connector into an engine's pod. Its init container runs this."""
    from kvpush_connector.payload import install_payload

    install_payload(folder)
