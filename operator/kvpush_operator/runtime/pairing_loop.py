"""Reads each prefill engine's push metrics, and publishes the weights that follow from them."""

import asyncio
import logging
from collections import defaultdict
from typing import NoReturn

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from kvpush_common import kinds, labels, plan
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS
from kvpush_connector import contract
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import InvalidResource, read_inference
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.manifests.children import build_plan_config_map
from kvpush_operator.planning.observed import is_ready, is_running, label, pod_url
from kvpush_operator.planning.pairing import Bandwidths, Totals, next_plan
from kvpush_operator.runtime.applier import Applier, NameTaken
from kvpush_operator.runtime.cache import Cache, Key

log = logging.getLogger(__name__)

PERIOD_SECONDS = 2


class PairingLoop:
    def __init__(self, cache: Cache, applier: Applier, session: aiohttp.ClientSession) -> None:
        self._cache, self._applier, self._session = cache, applier, session
        self._bandwidths: dict[Key, Bandwidths] = {}

    async def run(self) -> NoReturn:
        while True:
            self._bandwidths = {key: self._bandwidths.get(key, Bandwidths()) for key in self._cache.resources()}
            await asyncio.gather(*map(self._update, self._bandwidths), asyncio.sleep(PERIOD_SECONDS))

    async def _update(self, key: Key) -> None:
        ready = [pod for pod in self._cache.all(key, kinds.POD) if is_ready(pod)]
        prefills, decodes = ([pod for pod in ready if label(pod, labels.ROLE) == role] for role in Role)
        resource = self._cache.resource(key)
        if not (resource and prefills and decodes):
            return
        peers = {
            prefill["metadata"]["name"]: [
                decode["metadata"]["name"]
                for decode in decodes
                if label(decode, labels.PAIRING_KEY) == label(prefill, labels.PAIRING_KEY)
            ]
            for prefill in prefills
        }
        bandwidths = self._bandwidths[key]
        await asyncio.gather(*(self._scrape(pod, bandwidths) for pod in prefills))
        measured = bandwidths.of({(prefill, decode) for prefill in peers for decode in peers[prefill]})
        old = plan.read_plan(self._cache.get(key, kinds.CONFIG_MAP, plan.config_map_name(key.name)))
        try:
            inference = read_inference(resource)
            new = next_plan(peers, measured if inference.spec.pairing.policy is PairingPolicy.LATENCY else {}, old)
            await self._applier.apply(key, build_plan_config_map(inference, new))
        except (InvalidResource, NameTaken, *TRANSIENT_ERRORS) as error:
            log.warning("the pairing plan was not published", extra={"resource": "/".join(key), "error": str(error)})

    async def _scrape(self, pod: Manifest, bandwidths: Bandwidths) -> None:
        if not is_running(pod):
            return
        url = f"{pod_url(pod)}/metrics"
        try:
            async with self._session.get(url, timeout=aiohttp.ClientTimeout(total=PERIOD_SECONDS)) as response:
                lines = [line for line in (await response.text()).splitlines() if line.startswith("kvpush_")]
            by_peer: defaultdict[str, dict[str, float]] = defaultdict(dict)
            for family in text_string_to_metric_families("\n".join(lines)):
                for sample in family.samples:
                    by_peer[sample.labels.get("peer", "")][sample.name] = sample.value
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return  # the last figures stand
        for peer, values in by_peer.items():
            names = f"{contract.PUSH_SECONDS_METRIC}_sum", f"{contract.PUSH_BYTES_METRIC}_total"
            bandwidths.observe((pod["metadata"]["name"], peer), Totals(*(values.get(name, 0) for name in names)))
