"""Runs `kvpush size` from top to bottom."""

import asyncio
import json
import os
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import msgspec
from rich.console import Console

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.sizing.advice import resource_for
from kvpush_capacity.sizing.kinds import can_pair, flags_of, kinds_for
from kvpush_capacity.sizing.model_shape import ModelShape
from kvpush_capacity.sizing.prediction import Predictor
from kvpush_capacity.sizing.search import Search, find_layouts
from kvpush_capacity.traces.load import read_load
from kvpush_capacity.trial import objectives_for
from kvpush_cli.documents import read_inferences
from kvpush_cli.exits import CommandError, explain, fail, warn
from kvpush_cli.running import read_running, session_to
from kvpush_cli.size.model_files import is_local, read_model
from kvpush_cli.size.report import Advice, as_json, as_yaml
from kvpush_common.kube import TRANSIENT_ERRORS, connect
from kvpush_connector.contract import IDENTITY_ROUTE, Connector, Identity, Role
from kvpush_connector.load_report import LOAD_QUERY
from kvpush_operator.api.profiles import ProfileName
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.engines import Endpoint
from kvpush_operator.manifests.meta import MAX_PREFIX
from kvpush_operator.revisions import is_outdated
from kvpush_router.settings import Roles

ENGINE_IMAGE = "public.ecr.aws/deep-learning-containers/vllm:0.34.0-gpu-py312-cu130-ubuntu24.04-ec2"
MOST_ASKED = 8  # endpoints of each role
MOST_PROCESSES = 4  # as many as there are families


@dataclass(frozen=True)
class Question:
    name: str | None
    namespace: str | None
    filename: str | None
    model: str | None
    profile: ProfileName
    load: str
    rate: float | None
    ttft_ms: int | None
    tpot_ms: int | None


def run_size(question: Question, prints_json: bool) -> None:
    try:
        with Console(stderr=True).status("Simulating layouts"):
            advice = _advise(question)
    except (CapacityError, CommandError, InvalidResource, *TRANSIENT_ERRORS) as error:
        fail(explain(error))
    print(json.dumps(as_json(advice), indent=2) if prints_json else as_yaml(advice))


def _advise(question: Question) -> Advice:
    load = read_load(question.load)
    if not (rate := question.rate or load.peak_rate):
        raise CapacityError(f"{load.name} has no rate of its own. Give the peak requests a second as --rate")
    inference, running = (
        asyncio.run(_read(question.name, question.namespace)) if question.name else (_new(question), {})
    )
    spec, shape = inference.spec, _shape(inference, question.model, is_needed=not running)
    if spec.kv_transfer.connector is not Connector.KV_PUSH:
        raise CapacityError(f"only KVPush can be simulated, and {inference.name} has {spec.kv_transfer.connector}")
    kinds = {role: kinds_for(role, spec, shape, running) for role in Role}
    load = load.within(min(each.hardware.most_tokens for role in Role for each in kinds[role]))
    objectives = objectives_for(load, spec.objectives, question.ttft_ms, question.tpot_ms)
    search = Search(Predictor(load, objectives, Roles(spec.router.roles)), rate)
    quiet = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C prints no worker's traceback
    with ProcessPoolExecutor(min(MOST_PROCESSES, os.cpu_count() or 1), initializer=quiet) as pool:
        found = find_layouts(search, kinds, partial(can_pair, shape=shape), pool.map)
    resource = resource_for(inference, found[0].layout, objectives, load, rate)
    read_inference(resource, is_stored=True)
    if (budget := spec.explicit().get("autoscaling", {}).get("maxGPUs")) and found[0].layout.gpus > budget:
        warn(f"autoscaling.maxGPUs is raised from {budget} to {found[0].layout.gpus}, which the rate needs")
    return Advice(load, rate, objectives, found, resource, has_shape=bool(shape))


def _new(question: Question) -> Inference:
    if question.filename:
        inference, *others = read_inferences([question.filename])
        if others:
            raise CapacityError(f"{question.filename} has {1 + len(others)} resources, and one is needed")
        return inference
    assert question.model
    if is_local(question.model):
        raise CapacityError(
            "engines cannot load a local folder. Also give a resource that says where they can, with -f"
        )
    name = re.sub("[^a-z0-9]+", "-", question.model.rstrip("/").rpartition("/")[2].lower()).lstrip("-0123456789")
    spec = {
        "model": {"uri": question.model if "://" in question.model else f"hf://{question.model}"},
        "engine": {"image": ENGINE_IMAGE},
        "hardware": {"profile": question.profile},
    }
    metadata = {"name": name[:MAX_PREFIX].rstrip("-") or "model", "namespace": question.namespace}
    return read_inference({"metadata": metadata, "spec": spec})


def _shape(inference: Inference, given: str | None, is_needed: bool) -> ModelShape | None:
    model, flags = inference.spec.model, flags_of(inference.spec, Role.DECODE)
    try:
        return read_model(given or model.uri, None if given else model.revision, flags.quantizes_to_fp8)
    except CapacityError as error:
        if given or is_needed:
            raise
        warn(f"only the present tensor sizes are tried, because {error}")
        return None


async def _read(name: str, namespace: str | None) -> tuple[Inference, dict[Role, list[Identity]]]:
    """Also returns what its engines have measured. Those of an older revision may have other sizes."""

    async def identify(endpoint: Endpoint) -> Identity:
        async with (
            session_to(kube, running.namespace, endpoint.pod, endpoint.port) as session,
            session.get(f"{IDENTITY_ROUTE}?{LOAD_QUERY}", raise_for_status=True) as response,
        ):
            return msgspec.json.decode(await response.read(), type=Identity)

    async with connect() as kube:
        running = await read_running(kube, name, namespace)
        current = [
            it for each in running.engines if not is_outdated(running.inference.spec, each) for it in each.endpoints
        ]
        asked = {role: [each for each in current if each.role is role][:MOST_ASKED] for role in Role}
        return running.inference, {
            role: await asyncio.gather(*map(identify, some)) for role, some in asked.items() if some
        }
