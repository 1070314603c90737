"""The fleet as the scheduler sees it: the usable endpoints and their pairs, indexed for quick choices."""

import copy
import math
import sys
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from functools import cached_property

from kvpush_common.plan import LATENCY_POLICY, Plan
from kvpush_connector.contract import Role
from kvpush_router.fleet.endpoint import Endpoint, PairingGroup
from kvpush_router.fleet.hash_order import HashOrder
from kvpush_router.fleet.intent import SERVING, Intent
from kvpush_router.fleet.neighbours import Neighbours
from kvpush_router.fleet.pairs import PLAN_GRACE_SECONDS, Pair, build_pairs
from kvpush_router.fleet.stand_ins import build_stand_in_pairs

NO_SHARE = 1e-9  # the weight of an endpoint that the plan sends nothing to


class Snapshot:
    """Its endpoints, pairs and weights never change. Load and health do: they are read from each endpoint and pair."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        plan: Plan | None,
        settled: bool,
        now: float,
        intent: Intent = SERVING,
        last_resorts: Sequence[Endpoint] = (),
    ) -> None:
        endpoints = [each for each in endpoints if intent.shares.get(each.url) != 0] or endpoints
        self.last_resorts, self.intent, self._built_at = last_resorts, intent, now
        self.canary_percent = max((intent.shares.get(each.url, 0) for each in endpoints), default=0)
        layouts = (each.identity.layout for each in endpoints if each.identity and each.identity.layout)
        self.most_tokens = max((layout.max_tokens for layout in layouts), default=sys.maxsize)  # of one request
        self.settled = settled  # false while some address has yet to be asked for its identity
        self.typical_tokens = plan.typical_tokens if plan and plan.seconds_per_token else None  # of a push, if measured
        self.follows_latency = plan is None or plan.policy == LATENCY_POLICY
        self._verified = [each for each in endpoints if each.url not in intent.unverified]
        self._index(endpoints, build_pairs(self._verified, plan, now))
        _introduce_siblings(endpoints, self.pairs_to)

        # A new endpoint that the plan leaves out gets pairs when its grace period ends.
        grace_ends = (endpoint.joined_at + PLAN_GRACE_SECONDS for endpoint in endpoints)
        self.expires_at = min((end for end in grace_ends if end > now), default=math.inf)

    def _index(self, endpoints: Sequence[Endpoint], pairs_from: dict[Endpoint, list[Pair]]) -> None:
        self.endpoints, self.pairs_from, self._members = endpoints, pairs_from, frozenset(endpoints)
        self._parts: dict[Hashable, Snapshot] = {}
        self.pairs_to: dict[Endpoint, list[Pair]] = {}  # only those with a weight
        for pair in self.pairs():
            if pair.weight:
                self.pairs_to.setdefault(pair.decode, []).append(pair)
        self.prefills = list(self.pairs_from)  # those with a pair
        self._shares = {decode: sum(pair.weight for pair in pairs) for decode, pairs in self.pairs_to.items()}
        self.paired_decodes = HashOrder(self._shares)
        self.for_unsplit = self.order_for_unsplit(endpoints)
        self._answer_flags = {each.answer_flags for each in self.for_unsplit.endpoints if each.answer_flags}

        # During a rollout there are several pairing groups, and some may have no prefill endpoint.
        with_prefill = {endpoint.pairing_group for endpoint in self._verified if endpoint.role is Role.PREFILL}
        self.decodes_by_group: dict[PairingGroup, list[Endpoint]] = {}
        self.unpaired_decodes: list[Endpoint] = []
        for decode in (endpoint for endpoint in endpoints if endpoint.role is Role.DECODE):
            if decode.pairing_group in with_prefill and decode.url not in self.intent.unverified:
                self.decodes_by_group.setdefault(decode.pairing_group, []).append(decode)
            else:
                self.unpaired_decodes.append(decode)

        self.adapters: dict[str, dict[str, dict[Endpoint, bool]]] = {}  # by name and version: whether it is current
        self.loading_adapters: set[str] = set()
        for endpoint, adapter in ((each, adapter) for each in endpoints for adapter in each.adapters):
            if adapter.version:
                self.adapters.setdefault(adapter.name, {}).setdefault(adapter.version, {})[endpoint] = (
                    adapter.is_current
                )
            elif adapter.is_loading:
                self.loading_adapters.add(adapter.name)

    def side(self, is_new: bool) -> "Snapshot":
        """The part of the fleet that serves one side of a canary."""
        intent = self.intent
        return self._part(is_new, lambda it: it.role not in intent.canary_roles or (it.url in intent.shares) == is_new)

    def current_version(self, adapter: str) -> str:
        """Engines keep a version that they have replaced. So this stays the old one until all have the new."""
        versions = {name: holders for name, holders in self.adapters.get(adapter, {}).items() if any(holders.values())}
        return max(versions, key=lambda each: (len(versions[each]), sum(versions[each].values()), each), default="")

    def holders_of(self, adapter: str, version: str) -> "Snapshot":
        holders = self.adapters.get(adapter, {}).get(version, {})
        return self if len(holders) == len(self.endpoints) else self._part((adapter, version), holders.__contains__)

    def _part(self, name: Hashable, has: Callable[[Endpoint], bool]) -> "Snapshot":
        """It has only pairs that the whole has, since only those are probed and hold peer slots."""

        def within(rows: Mapping[Endpoint, list[Pair]]) -> dict[Endpoint, list[Pair]]:
            kept = {source: [it for it in pairs if has(it.decode)] for source, pairs in rows.items() if has(source)}
            return {source: pairs for source, pairs in kept.items() if pairs}

        if name not in self._parts:
            neighbours, stand_ins = self.neighbours, within(self.stand_ins)
            part = self._parts[name] = copy.copy(self)
            part.last_resorts, part._verified = list(filter(has, self.last_resorts)), list(filter(has, self._verified))
            part._index(list(filter(has, self.endpoints)), within(self.pairs_from))
            part.stand_ins, part.neighbours = stand_ins, neighbours.within(part._members)
        return self._parts[name]

    def has(self, endpoint: Endpoint) -> bool:
        return endpoint in self._members

    def answers_like_decode(self, endpoint: Endpoint) -> bool:
        """Whether it has the flags of a decode endpoint, such as its tool parser. With none left, any endpoint does."""
        return endpoint.answer_flags in self._answer_flags or endpoint.name in self.for_unsplit.by_name

    def pairs(self) -> Iterator[Pair]:
        return (pair for pairs in self.pairs_from.values() for pair in pairs)

    @cached_property
    def stand_ins(self) -> dict[Endpoint, list[Pair]]:
        """The pairs of each decode endpoint that can do prefill's job."""
        return build_stand_in_pairs(self._verified, self._built_at)

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self._verified, self.pairs_from, self.intent.unverified)

    def stand_in_pairs(self) -> Iterator[Pair]:
        return (pair for pairs in self.stand_ins.values() for pair in pairs)

    def order_for_unsplit(self, allowed: Sequence[Endpoint]) -> HashOrder:
        """Orders the decode endpoints among these. If there are none, it orders the prefill endpoints."""
        candidates = [endpoint for endpoint in allowed if endpoint.role is Role.DECODE] or allowed
        return HashOrder({endpoint: self._shares.get(endpoint, NO_SHARE) for endpoint in candidates})


def _introduce_siblings(endpoints: Sequence[Endpoint], paired: Container[Endpoint]) -> None:
    by_engine: dict[str, list[Endpoint]] = {}
    for endpoint in endpoints:
        by_engine.setdefault(endpoint.engine, []).append(endpoint)
    for endpoint in endpoints:
        endpoint.siblings = list(filter(endpoint.is_sibling_of, by_engine[endpoint.engine]))
        # One that the plan leaves with no pair stays idle, and would make all the others look busy.
        endpoint.kept_even_with = [each for each in endpoint.siblings if each in paired or endpoint not in paired]


class SnapshotCache:
    """Holds the latest endpoints and plan. It builds a snapshot only when one is wanted, since that is costly."""

    def __init__(self) -> None:
        self.endpoints: Sequence[Endpoint] = ()
        self._last_resorts: Sequence[Endpoint] = ()
        self.plan: Plan | None = None
        self._settled, self.intent = False, SERVING
        self._snapshot: Snapshot | None = None

    def set_endpoints(
        self, endpoints: Sequence[Endpoint], settled: bool = True, last_resorts: Sequence[Endpoint] = ()
    ) -> None:
        self.endpoints, self._settled, self._last_resorts, self._snapshot = endpoints, settled, last_resorts, None

    def set_plan(self, plan: Plan | None) -> None:
        self.plan, self._snapshot = plan, None

    def at(self, now: float) -> Snapshot:
        if self._snapshot is None or now >= self._snapshot.expires_at:
            self._snapshot = Snapshot(self.endpoints, self.plan, self._settled, now, self.intent, self._last_resorts)
        return self._snapshot
