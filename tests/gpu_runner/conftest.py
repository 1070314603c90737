"""Official vLLM and NIXL as processes, on vLLM's GPU runner: in Triton's interpreter, or on a GPU."""

from dataclasses import dataclass

import pytest

from kvpush_connector.contract import Role
from kvpush_lab import client
from kvpush_lab.fetch.engine import fetch_engine
from kvpush_lab.gpu.engines import GpuModel, chosen_device, gpu_stack
from kvpush_lab.gpu.machine import Device
from kvpush_lab.gpu.report import LOG_PROPERTY, log_excerpt
from kvpush_lab.stack import Server, Stack
from tests.support.tiers import tier

# The fallback stays on, because only then does an answer start from prefill's token.
ROUTER_FLAGS = "--min-remote-prefill-tokens=0", "--probes-per-minute=0"
LATEST_STACK = pytest.StashKey[Stack]()


@dataclass
class Engines:
    model: GpuModel
    stack: Stack
    prefill: Server
    decode: Server
    router: Server  # for those two
    spare: Server | None  # a second decode engine

    def start_router_for(self, decode_urls):
        members = [f"--prefill={self.prefill.url}", *(f"--decode={url}" for url in decode_urls)]
        return self.stack.start_router_for(members, *ROUTER_FLAGS)


@pytest.fixture(scope="module")
def engines(request):
    """Takes a case as its parameter. It starts the spare only if one of the chosen tests needs it."""
    model, failed_before = GpuModel(request.param, chosen_device()), request.session.testsfailed
    needs_spare = any(
        "spare" in item.fixturenames and item.callspec.params["engines"] is model.case
        for item in request.session.items
        if item.path == request.path
    )
    if model.device is Device.INTERPRETER:
        with tier():
            fetch_engine()
    with gpu_stack(model.device) as stack:
        request.config.stash[LATEST_STACK] = stack
        prefill, decode = (stack.start_engine(role, model) for role in (Role.PREFILL, Role.DECODE))
        spare = stack.start_engine(Role.DECODE, model) if needs_spare else None
        stack.wait_for_engines()
        if model.device is Device.CUDA:
            for engine in stack.servers:
                client.request_json(f"{engine.url}/collective_rpc", {"method": "lag_like_a_large_model"})
        yield Engines(
            model, stack, prefill, decode, stack.start_router(*ROUTER_FLAGS, engines=[prefill, decode]), spare
        )
        stack.keep_logs = request.session.testsfailed > failed_before


@pytest.fixture
def spare(engines):
    return engines.spare


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Gives a failed test its engines' logs, for the report."""
    report = yield
    if report.failed and (stack := item.config.stash.get(LATEST_STACK, None)):
        logs = [server.log for server in stack.servers if server.log.exists()]
        item.user_properties += [(LOG_PROPERTY, log_excerpt(log)) for log in logs]
    return report
