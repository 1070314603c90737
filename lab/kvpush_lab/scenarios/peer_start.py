"""Starts engines of a real model beside a slow hub, with no shared volume, and sees where each gets its files."""

import asyncio
import hashlib
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

from kvpush_capacity.bench.clients import cpu_seconds
from kvpush_common.labels import HTTP_PORT
from kvpush_connector.contract import FILES_PORT, Role
from kvpush_connector.files.listing import FILE_ROUTE, WEIGHTS_ROUTE
from kvpush_connector.files.server import LOWEST_PRIORITY
from kvpush_lab import client, deploy, paths
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.cluster.layout import HUB_ADDRESS
from kvpush_lab.engines import Model
from kvpush_lab.fetch.models import REAL_MODEL
from kvpush_lab.model_hub import COMMIT, ModelHub, model_hub
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, stream
from kvpush_lab.scenarios.stage import deployed
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.manifests.weights import CACHE_PATH

NAME, WEIGHTS = "peers", "model.safetensors"
HUB_BYTES_PER_SECOND, SLOW_MEGABITS = 10e6, 150
FOLDER = "--".join(["models", *REAL_MODEL.split("/")])
SNAPSHOT = f"{CACHE_PATH}/huggingface/hub/{FOLDER}/snapshots/{COMMIT}"
VLLM_CACHE = f"{CACHE_PATH}/vllm"
INVARIANTS = {
    **dict.fromkeys(("hub_share", "hub_share_with_a_peer_killed"), ("<=", 0.01)),
    "hub_share_with_corrupt_peers": (">=", 0.9),
    "percent_at_the_kill": (">=", 20),
    "cache_files_taken": (">=", 1),
    **dict.fromkeys(("corrupt_files_loaded", "wrong_answers", "stages_not_shown"), ("==", 0)),
}
TARGETS = {"peers_tpot_while_copying": ("<=", 1.1)}


class Story:
    def __init__(self, kubectl: Kubectl, hub: ModelHub) -> None:
        self._kubectl, self._hub = kubectl, hub
        self._size = sum(each.stat().st_size for each in hub.folder.iterdir())
        self._stages: set[str] = set()
        self.figures: dict[str, Any] = {"corrupt_files_loaded": 0, "wrong_answers": 0}
        self._expected = self._chat(self._pod(Role.DECODE)).answer.text

    def tell(self) -> None:
        with step("Time a peer's streams while its weights are copied, and then while another pod's are"):
            timed, other = self._pod(Role.DECODE), self._pod(Role.PREFILL)
            slowdown, cost, gigabytes_per_second = self._copy_beside_streams(timed, timed)
            self.figures |= {"peers_tpot_while_copying": slowdown, "senders_cpu_seconds_per_gb": cost}
            self.figures["copied_gb_per_second"] = gigabytes_per_second
            self.figures["bystanders_tpot_while_copying"] = self._copy_beside_streams(other, timed)[0]
        with step("Start an engine from its peers"):
            self._start_one("")
        with step("Start one while the peer that it copies from is killed"):
            self._start_one("_with_a_peer_killed", self._kill_the_sender)
        with step("Start one whose peers both have corrupt weights"):
            for role in Role:
                with self._pod(role).path(f"{SNAPSHOT}/{WEIGHTS}").open("r+b") as file:
                    file.seek(self._size // 2)
                    file.write(b"corrupt")
            self._start_one("_with_corrupt_peers")
        self.figures["stages_not_shown"] = len({"Weights with a percentage", "Warming"} - self._stages)

    def _start_one(self, suffix: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        sent, began = self._hub.sent_bytes, time.monotonic()
        self._scale(2)
        meanwhile()
        wait_until(self._is_ready, "the new engine", 400, interval=0.5)
        self.figures[f"seconds_to_start{suffix}"] = round(time.monotonic() - began)
        self.figures[f"hub_share{suffix}"] = round((self._hub.sent_bytes - sent) / self._size, 5)
        new = self._pod(Role.DECODE, 1)
        loaded = hashlib.sha256(new.path(f"{SNAPSHOT}/{WEIGHTS}").read_bytes()).hexdigest()
        self.figures["corrupt_files_loaded"] += loaded != self._hub.hash_of(WEIGHTS)
        self.figures["wrong_answers"] += self._chat(new).answer.text != self._expected
        # A file that has a peer's very time was copied, and not made again.
        theirs = {each.stat().st_mtime_ns for role in Role for each in self._pod(role).path(VLLM_CACHE).rglob("*")}
        taken = sum(each.is_file() and each.stat().st_mtime_ns in theirs for each in new.path(VLLM_CACHE).rglob("*"))
        self.figures.setdefault("cache_files_taken", taken)
        self._scale(1)
        deploy.wait_until_settled(self._kubectl, NAME)

    def _kill_the_sender(self) -> None:
        peers, name = [self._pod(role) for role in Role], self._name(Role.DECODE, 1)
        address = wait_until(
            lambda: (it := self._kubectl.get("pod", name)) and it["status"].get("podIP"), "its address"
        )
        with ExitStack() as stack:
            for each in peers:
                stack.enter_context(each.slowed(Pod(name, address, ""), SLOW_MEGABITS))
            before = {each: _sent_bytes(each) for each in peers}
            wait_until(lambda: self._percent() >= 20, "the status to show the copy", 120, interval=0.2)
            sender = max(peers, key=lambda each: _sent_bytes(each) - before[each])
            self.figures["percent_at_the_kill"] = round(100 * (_sent_bytes(sender) - before[sender]) / self._size)
            sender.signal(signal.SIGKILL)

    def _copy_beside_streams(self, sender: Pod, timed: Pod) -> tuple[float, float, float]:
        """Times one engine's streams, in turn with and without the lab reading a pod's weights as fast as it can.

        Returns the ratio of their TPOT, the file server's CPU seconds for a gigabyte, and the gigabytes a second.
        """
        files, is_copying = f"http://{sender.address}:{FILES_PORT}", threading.Event()
        deploy.pod_urls(self._kubectl, NAME, Role.PREFILL)  # for the key
        client.request_json(f"{files}{WEIGHTS_ROUTE}?repository={REAL_MODEL}&commit={COMMIT}")

        def copy() -> None:
            # A real copier is on another node. This one shares the engines' cores, so it gives way where it can.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), LOWEST_PRIORITY)
            buffer = bytearray(2**20)
            while is_copying.is_set():
                with client.request(files + FILE_ROUTE + self._hub.hash_of(WEIGHTS)) as response:
                    while is_copying.is_set() and response.readinto(buffer):
                        pass

        servers = [pid for pid in sender.processes() if b"files.server" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        ratios, seconds, sent, used = [], 0.0, _sent_bytes(sender), sum(map(cpu_seconds, servers))
        for _ in range(5):
            quiet, began = median(self._chat(timed).gaps), time.monotonic()
            is_copying.set()
            (thread := threading.Thread(target=copy)).start()
            ratios.append(median(self._chat(timed).gaps) / quiet)
            is_copying.clear()
            thread.join()
            seconds += time.monotonic() - began
        gigabytes, used = (_sent_bytes(sender) - sent) / 1e9, sum(map(cpu_seconds, servers)) - used
        return round(median(ratios), 2), round(used / gigabytes, 2), round(gigabytes / seconds, 1)

    def _chat(self, pod: Pod) -> Exchange:
        async def ask() -> Exchange:
            async with aiohttp.ClientSession() as session:
                return await stream(session, url, exchange)

        deploy.pod_urls(self._kubectl, NAME, Role.DECODE)  # for the key
        url = f"http://{pod.address}:{HTTP_PORT}"
        exchange = Exchange("Tell me about rivers.", 32, Api.CHAT, headers=client.credentials(url))
        assert asyncio.run(ask()).end is End.COMPLETE, exchange.error
        return exchange

    def _percent(self) -> int:
        starting = self._kubectl.get("di", NAME)["status"].get("starting", [])
        self._stages |= {each["stage"] + " with a percentage" * ("percent" in each) for each in starting}
        return int(max((each.get("percent", 0) for each in starting), default=0))

    def _is_ready(self) -> bool:
        self._percent()
        status = self._kubectl.get("di", NAME)["status"]
        return bool((status["prefill"]["ready"], status["decode"]["ready"]) == (1, 2))

    def _scale(self, decodes: int) -> None:
        self._kubectl.patch("di", NAME, {"spec": {"decode": {"replicas": decodes}}})

    def _name(self, role: Role, ordinal: int) -> str:
        return f"{NAME}-{role}-{self._kubectl.get('di', NAME)['status'][role]['revision']}-{ordinal}"

    def _pod(self, role: Role, ordinal: int = 0) -> Pod:
        return Pod.find(self._kubectl, self._name(role, ordinal))


def _sent_bytes(pod: Pod) -> int:
    lines = pod.path("/proc/1/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")


def peer_start(kubectl: Kubectl) -> Verdict:
    (folder,) = (paths.MODELS / "hub" / FOLDER / "snapshots").iterdir()
    with model_hub(REAL_MODEL, folder, HUB_ADDRESS, HUB_BYTES_PER_SECOND) as hub:
        resource = deploy.lab_resource(NAME, Model.REAL)
        del resource["spec"]["model"]["cacheClaimName"]
        # The lab's image would have them all share one compile cache, and ask no hub.
        own = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "VLLM_CACHE_ROOT": VLLM_CACHE}
        resource["spec"]["engine"].setdefault("env", []).extend({"name": name, "value": it} for name, it in own.items())
        with deployed(kubectl, resource):
            story = Story(kubectl, hub)
            story.tell()
    return Verdict(story.figures, INVARIANTS, TARGETS)
