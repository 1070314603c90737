"""Narrows the fleet to the part that may serve a request: its side of a canary, and the engines with its adapter."""

import random

from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.placement import WaitsApart
from kvpush_router.scheduling.request import RequestState
from kvpush_router.settings import FallbackPolicy, Settings


class Parts:
    def __init__(self, settings: Settings, chance: random.Random) -> None:
        self._needs_pair, self._chance = settings.fallback_policy is FallbackPolicy.FAIL, chance

    def of(self, request: RequestState, whole: Snapshot) -> Snapshot:
        """Notes the side and the adapter's version on the request. Raises WaitsApart while its adapter is loading."""
        part, model = self._side(request, whole), request.facts.model
        if model not in whole.adapters and model not in whole.loading_adapters:
            request.adapter_version = request.adapter_version if request.resumes_from else ""
            return part
        for each in (part, whole):
            version = request.adapter_version if request.resumes_from else each.current_version(model)
            if self._can_serve(holders := each.holders_of(model, version)):
                request.adapter_version = version
                return holders
        if model in whole.loading_adapters and not request.resumes_from:
            raise WaitsApart
        request.adapter_version = version
        return holders if holders.endpoints else whole  # where an engine says that there is no such model

    def _side(self, request: RequestState, whole: Snapshot) -> Snapshot:
        """A retry may go anywhere. It still counts for the side that it began on."""
        if not whole.canary_percent or not request.facts.generates or request.facts.stored_id or request.is_retry:
            return whole
        if request.is_for_canary is None:
            request.is_for_canary = self._is_for_canary(request, whole)
        side = whole.side(request.is_for_canary)
        request.canary = whole.intent.canary if self._can_serve(side) else ""
        return side if request.canary else whole

    def _is_for_canary(self, request: RequestState, whole: Snapshot) -> bool:
        """A session stays where it is cached. A new one goes by its hash, so that all routers choose alike."""
        if (session := request.anchors.conversation if request.anchors else None) is None:
            return 100 * self._chance.random() < whole.canary_percent
        homes = (each for each in request.affinity.homes if each.role in whole.intent.canary_roles and whole.has(each))
        home = next(homes, None)
        return home.url in whole.intent.shares if home else session % 100 < whole.canary_percent

    def _can_serve(self, part: Snapshot) -> bool:
        return bool(part.pairs_from if self._needs_pair else part.endpoints)
