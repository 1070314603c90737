"""Engines and a router as plain processes on loopback."""

import itertools
import json
import math
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from yarl import URL

from kvpush_common.plan import FULL_MESH
from kvpush_connector import contract
from kvpush_connector.compatibility import QUALIFIED_VERSIONS
from kvpush_connector.contract import CONFIG_FLAG, Connector, Role
from kvpush_connector.internal_key import KEY_FILE_VARIABLE, InternalKey
from kvpush_connector.payload import install_payload
from kvpush_connector.shape import Shape
from kvpush_lab import paths
from kvpush_lab.client import Scrape, internal_keys, try_json
from kvpush_lab.engines import Servable, backend_environment, default_backend, engine_environment
from kvpush_lab.fetch import engine as engine_env
from kvpush_lab.fetch.models import fetch_models, fetch_tiny_models
from kvpush_lab.processes import Daemon, Word, free_port, wait_until
from kvpush_operator.api.profiles import Backend
from kvpush_operator.api.spec import Parallelism
from kvpush_operator.manifests.groups import parallelism_flags

KVPUSH = Path(sys.executable).with_name("kvpush")
ENGINE_START_SECONDS = 400
LOOPBACK = "127.0.0.1"


@dataclass
class Server:
    """A process that can be restarted at the same address."""

    name: str
    url: str
    command: Sequence[Word]
    log: Path
    env: Mapping[str, str] | None = None
    daemon: Daemon = field(init=False)

    def __post_init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.daemon = Daemon(self.command, self.log, self.env)

    def restart(self) -> None:
        self.daemon.kill()
        self.start()


@dataclass
class Group:
    """An engine that takes more than one `vllm serve`."""

    pods: list[Server]
    urls: list[str]  # of its endpoints

    def is_serving(self) -> bool:
        return all((it := try_json(url + contract.IDENTITY_ROUTE)) and not it["problem"] for url in self.urls)

    def wait(self) -> None:
        wait_until(self.is_serving, self.pods[0].name, ENGINE_START_SECONDS, [pod.daemon for pod in self.pods], 0.5)


def install_connector(folder: Path) -> Path:
    """Returns the launcher of a copy of the connector. On a vLLM that is on trial, the copy accepts any version."""
    launcher = install_payload(folder)
    if engine_env.chosen_vllm() not in QUALIFIED_VERSIONS:
        with (folder / "kvpush_connector" / "compatibility.py").open("a") as module:
            module.write("\n\ndef check_vllm_version(version=None):\n    pass\n")
    return launcher


class Stack:
    def __init__(self, folder: Path, backend: Backend) -> None:
        self.folder, self.backend = folder, backend
        self.pod_address: str | None = None  # with one, engines choose where to listen, as they do in a pod
        self.engines: dict[Role, list[Server]] = {role: [] for role in Role}
        self.servers: list[Server] = []
        self.python = engine_env.PYTHON
        self.engine_variables: dict[str, str] = {}
        self.keep_logs, self._group_numbers = False, itertools.count()
        self.launcher = install_connector(folder / "connector")
        # As in a pod. It closes the side channels, while HTTP on loopback stays open.
        self.internal_key, self.key_file = InternalKey(secrets.token_hex(32)), folder / "internal-key"
        self.key_file.write_text(self.internal_key.text)

    def start_engine(
        self,
        role: Role,
        model: Servable,
        connector: Connector = Connector.KV_PUSH,
        flags: Sequence[str] = (),
        offload_bytes: int = 0,
        **extra_config: object,
    ) -> Server:
        name, port = f"{role}-{len(self.engines[role])}", free_port()
        config = contract.kv_transfer_config(connector, role, self.backend, extra_config, offload_bytes)
        host = self.pod_address or LOOPBACK
        flags = [*([] if self.pod_address else ["--host", host]), *flags]
        if self.pod_address:  # only loopback is open without the key
            internal_keys[host] = self.internal_key
        engine = self._launch(name, model, config, flags, host, port, {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())})
        self.engines[role].append(engine)
        return engine

    def start_group(
        self,
        role: Role,
        model: Servable,
        shape: Shape,
        connector: Connector = Connector.KV_PUSH,
        flags: Sequence[str] = (),
    ) -> Group:
        """Runs the launcher once for each pod of a wide engine, each at a loopback address of its own.

        Call it within `private_network`, because PyTorch's rendezvous listens on every address.
        """
        number = next(self._group_numbers)
        hosts, port = [f"127.1.{number}.{1 + place}" for place in range(shape.pods)], 10_000 + 100 * number
        env = {
            contract.SHAPE_VARIABLE: shape.to_json(),
            contract.FIRST_POD_HOST_VARIABLE: hosts[0],
            contract.GROUP_PORT_VARIABLE: str(port + 50),
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 10),
        }
        sizes = Parallelism(tensor=shape.tensor, pipeline=shape.pipeline, data=shape.data, expert=shape.data > 1)
        config, group = contract.kv_transfer_config(connector, role, self.backend), Group([], [])
        for place, host in enumerate(hosts):
            name, own_flags = f"{role}-{number}-{place}", ["--host", host, *parallelism_flags(sizes), *flags]
            group.pods.append(self._launch(name, model, config, own_flags, host, port, env))
            endpoints = range(0 if shape.is_headless(place) else shape.pod_endpoints)
            group.urls += [f"http://{host}:{port + offset}" for offset in endpoints]
        return group

    def _launch(
        self,
        name: str,
        model: Servable,
        config: object,
        flags: Sequence[str],
        host: str,
        port: int,
        more: dict[str, str],
    ) -> Server:
        if model.is_tiny:
            fetch_tiny_models()
        command: list[Word] = [self.python, self.launcher, model.source, CONFIG_FLAG, json.dumps(config)]
        command += ["--served-model-name", model.served_name, "--port", port, *model.flags, *flags]
        env = engine_environment("lo") | {
            **engine_env.vllm_overlay(),
            **backend_environment(self.backend),
            "PATH": f"{self.python.parent}:{os.defpath}",
            "HOME": str(self.folder),
            "HF_HOME": str(paths.MODELS),
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            contract.ENGINE_NAME_VARIABLE: name,
            KEY_FILE_VARIABLE: str(self.key_file),
            "KVPUSH_LAB_LINK_DOWN": str(self.link_switch(name)),
            "KVPUSH_LAB_NO_ANSWERS": str(self.no_answers_switch(name)),
            "KVPUSH_LAB_COMPILE": str(self._compile_switch(name)),
            **more,
            **self.engine_variables,
        }
        return self.start(name, port, command, env, host)

    def link_switch(self, engine_name: str) -> Path:
        """Returns a file's path. On LIBFABRIC, all that the engine sends by NIXL fails while that file exists."""
        return self.folder / f"{engine_name}.link-down"

    def no_answers_switch(self, engine_name: str) -> Path:
        """Likewise: while that file exists, no new peer answers the engine's first read or write."""
        return self.folder / f"{engine_name}.no-answers"

    def stall_next_step(self, engine_name: str, kind: str, seconds: float) -> None:
        """Has a paced engine's next step run `nvcc` or `torch.compile` for that long, or else `spin`."""
        (draft := self.folder / f"{engine_name}.draft").write_text(f"{kind} {seconds}")
        draft.rename(self._compile_switch(engine_name))

    def _compile_switch(self, engine_name: str) -> Path:
        return self.folder / f"{engine_name}.compile"

    def wait_for_engines(self) -> None:
        for engine in (engine for engines in self.engines.values() for engine in engines):
            identify = partial(try_json, engine.url + contract.IDENTITY_ROUTE)
            wait_until(identify, engine.name, ENGINE_START_SECONDS, [engine.daemon])

    def start_router(self, *flags: Word, engines: Sequence[Server] | None = None) -> Server:
        """Starts a router for the given engines, or for all, and returns once it has warmed their pairs."""
        chosen = {role: [e for e in self.engines[role] if engines is None or e in engines] for role in Role}
        return self.start_router_for([f"--{role}={engine.url}" for role in Role for engine in chosen[role]], *flags)

    def start_router_for(self, members: Sequence[str], *flags: Word) -> Server:
        """Takes the members as `--prefill=URL` and `--decode=URL`."""
        port = free_port()
        command: list[Word] = [KVPUSH, "router", "--port", port, "--internal-key-file", self.key_file]
        router = self.start(f"router-{port}", port, [*command, *members, *flags])
        counts = {role: sum(member.startswith(f"--{role}=") for member in members) for role in Role}

        def has_all() -> bool:
            if not try_json(f"{router.url}/health"):
                return False
            return all(Scrape(router.url).total("kvpush_router_endpoints", role=role) == counts[role] for role in Role)

        wait_until(has_all, "the router", needs=[router.daemon])
        pairs = math.prod(counts.values())
        if max(counts.values()) <= FULL_MESH:
            wait_until(lambda: Scrape(router.url).total("kvpush_router_pairs") == pairs, "the router to warm its pairs")
        return router

    def start(
        self, name: str, port: int, command: Sequence[Word], env: Mapping[str, str] | None = None, host: str = LOOPBACK
    ) -> Server:
        url = str(URL.build(scheme="http", host=host, port=port))
        self.servers.append(Server(name, url, command, self.folder / f"{name}.log", env))
        return self.servers[-1]


@contextmanager
def process_stack(backend: Backend | None = None) -> Iterator[Stack]:
    """Yields an empty stack, and kills its processes at the end. Its logs are kept after an error."""
    engine_env.fetch_engine()
    fetch_models()
    with mock_stack(backend or default_backend()) as stack:
        yield stack


@contextmanager
def mock_stack(backend: Backend = Backend.UCX) -> Iterator[Stack]:
    """Is `process_stack` with nothing fetched, which is enough for routers and mock engines."""
    paths.RUNS.mkdir(parents=True, exist_ok=True)
    stack = Stack(Path(tempfile.mkdtemp(prefix="processes-", dir=paths.RUNS)), backend)
    try:
        yield stack
    except Exception:
        stack.keep_logs = True
        raise
    finally:
        for server in stack.servers:
            server.daemon.kill()
        if not stack.keep_logs:
            shutil.rmtree(stack.folder)
