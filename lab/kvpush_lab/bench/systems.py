"""The systems under comparison, whose engines all have the same settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from uv import find_uv_bin

from kvpush_connector.contract import Connector, Role
from kvpush_lab import paths
from kvpush_lab.bench.results import ALWAYS_SPLIT, KVPUSH, NEVER_SPLIT, ONE_ENGINE, PULL, STOCK_PUSH, TWO_UNSPLIT
from kvpush_lab.client import request
from kvpush_lab.engines import Model
from kvpush_lab.fetch.engine import PYTHON
from kvpush_lab.fetch.once import build_once
from kvpush_lab.processes import Word, free_port, run, wait_until
from kvpush_lab.stack import Server, Stack

VLLM_ROUTER_VERSION = "0.1.17"
VLLM_ROUTER_PACKAGES = f"vllm-router=={VLLM_ROUTER_VERSION}", "orjson==3.13.0"  # vLLM brings the rest that it needs
VLLM_ROUTER_FOLDER = paths.LAB / "vllm-router"
CONNECTORS = {PULL: Connector.NIXL_PULL, STOCK_PUSH: Connector.NIXL_PUSH, KVPUSH: Connector.KV_PUSH}


@dataclass(frozen=True)
class Systems:
    urls: dict[str, str]  # where each system takes requests
    pairs: dict[str, list[str]]  # the engines' URLs, for each system that has a connector of its own


def start_systems(stack: Stack, model: Model, flags: Sequence[str]) -> Systems:
    pairs = {
        name: [stack.start_engine(role, model, connector, flags) for role in Role]
        for name, connector in CONNECTORS.items()
    }
    alone = stack.start_engine(Role.DECODE, model, Connector.NIXL_PULL, flags)  # its connector is never used
    stack.wait_for_engines()
    urls = {ONE_ENGINE: alone.url, PULL: start_vllm_router(stack, *(engine.url for engine in pairs[PULL])).url}
    # vLLM 0.36's push needs a `transfer_id`, which vllm-router does not send. So ours drives it, and splits everything.
    always_split = "--min-remote-prefill-tokens=0", "--probes-per-minute=0"
    urls[STOCK_PUSH] = stack.start_router("--connector=NixlPush", *always_split, engines=pairs[STOCK_PUSH]).url
    # Pull's engines serve a request whole when it has no transfer parameters.
    urls |= {name: start_load_balancer(stack, pairs[PULL], policy).url for name, policy in TWO_UNSPLIT.items()}
    urls[KVPUSH] = stack.start_router("--roles=Fixed", engines=pairs[KVPUSH]).url
    # These two share kvpush's engines, so they must not probe them while another is being measured.
    for name, threshold in ((ALWAYS_SPLIT, 0), (NEVER_SPLIT, 10**6)):
        settings = f"--min-remote-prefill-tokens={threshold}", "--probes-per-minute=0"
        urls[name] = stack.start_router(*settings, engines=pairs[KVPUSH]).url
    return Systems(urls, {name: [engine.url for engine in pair] for name, pair in pairs.items()})


def start_vllm_router(stack: Stack, prefill: str, decode: str) -> Server:
    flags = ["--vllm-pd-disaggregation", "--kv-connector", "nixl", "--prefill", prefill, "--decode", decode]
    return _start_vllm_router(stack, flags)


def start_load_balancer(stack: Stack, engines: Sequence[Server], policy: str) -> Server:
    """Starts vllm-router in front of engines that each serve whole requests."""
    return _start_vllm_router(stack, ["--policy", policy, "--worker-urls", *(engine.url for engine in engines)])


def _start_vllm_router(stack: Stack, flags: Sequence[str]) -> Server:
    install = [
        find_uv_bin(),
        "pip",
        "install",
        "--python",
        str(PYTHON),
        "--no-deps",
        "--target",
        str(VLLM_ROUTER_FOLDER),
    ]

    def build() -> None:
        run(*install, *VLLM_ROUTER_PACKAGES)

    build_once(VLLM_ROUTER_FOLDER, f"Install vllm-router {VLLM_ROUTER_VERSION}", " ".join(VLLM_ROUTER_PACKAGES), build)
    port = free_port()
    command: list[Word] = [PYTHON, "-m", "vllm_router.launch_router", "--host", "127.0.0.1", "--port", port]
    command += flags
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "warning"]
    command += ["--worker-startup-check-interval", 1]
    router = stack.start(f"vllm-router-{port}", port, command, {"PYTHONPATH": str(VLLM_ROUTER_FOLDER)})

    def serves() -> bool:
        try:
            with request(f"{router.url}/v1/completions", {"prompt": "Hi", "max_tokens": 1}):
                return True
        except OSError:
            return False

    wait_until(serves, "vllm-router", needs=[router.daemon])  # its first request also teaches it the transfer mode
    return router
