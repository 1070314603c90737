"""Chooses a pair or a single endpoint from a snapshot. `candidates` decides which of these choices to ask for."""

import random
from collections.abc import Collection, Sequence

from kvpush_common.plan import PairState
from kvpush_connector.contract import Role
from kvpush_router.fleet.endpoint import Endpoint, PairingGroup
from kvpush_router.fleet.hash_order import HashOrder
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.affinity import Affinity, preferred_decode, preferred_pair
from kvpush_router.scheduling.load import SAMPLE, has_room, is_ahead_of_siblings, mean_requests, overload_threshold
from kvpush_router.scheduling.placement import Busy
from kvpush_router.scheduling.request import RequestState

# A decode endpoint's load is counted in open requests.
IDLE_LOAD = 16  # a step has a cost of its own, so a few requests more or fewer matter little
LOAD_OF_A_HANDOFF = 4  # of a typical prompt that it has yet to receive
WORTH_LEAVING_THE_PLAN = 1.25  # times the other pair's load and cost, multiplied together


class Picker:
    def __init__(self, probing: bool, chance: random.Random) -> None:
        self._probing, self._chance = probing, chance

    def pair_by_affinity(self, snapshot: Snapshot, affinity: Affinity, handoff_tokens: int, now: float) -> Pair | None:
        """Returns the pair whose caches suit the prompt, or None if there is none that load and health allow.

        With `handoff_tokens` 0, decode is expected to have the prompt already, so prefill's load does not matter.
        """
        if (decode := preferred_decode(affinity, snapshot.paired_decodes, handoff_tokens)) is None:
            return None
        pairs = [pair for pair in snapshot.pairs_to[decode] if pair.health.works(now, self._probing)]
        if handoff_tokens:
            shortest_queue = min(prefill.handoff_tokens for prefill in self.sample(snapshot.prefills))
            longest_queue = shortest_queue + affinity.shared_tokens
            pairs = [pair for pair in pairs if has_room(pair.prefill) and pair.prefill.handoff_tokens <= longest_queue]
            pairs = [pair for pair in pairs if pair.health.slow_until <= now]
        return preferred_pair(affinity, pairs) if pairs else None

    def pair_by_load(self, snapshot: Snapshot, tokens: int, now: float) -> Pair | None:
        """Returns a pair of the least loaded prefill endpoint that has one with room, or None if no pair works.

        Raises Busy if it is worth waiting: some pair works but is full, or is about to be probed.
        """
        sample = self.sample(snapshot.prefills)
        pair = self._pair_from(snapshot, sample, tokens, now)
        if pair or sample is snapshot.prefills:
            return pair
        return self._pair_from(snapshot, snapshot.prefills, tokens, now)

    def _pair_from(self, snapshot: Snapshot, prefills: Sequence[Endpoint], tokens: int, now: float) -> Pair | None:
        is_worth_waiting = False
        for prefill in self._by_load(snapshot, prefills):
            pairs = snapshot.pairs_from[prefill]
            working = self._working(pairs, now)
            if has_room(prefill) and (free := [pair for pair in working if has_room(pair.decode, tokens)]):
                return self._draw(snapshot, free, now)
            if working or (self._probing and any(pair.health.awaits_probe(now) for pair in pairs)):
                is_worth_waiting = True
        if is_worth_waiting:
            raise Busy
        return None

    def pair_for_retry(self, snapshot: Snapshot, request: RequestState, now: float) -> Pair | None:
        """Returns another working pair, if possible with other endpoints. A retry was admitted, so it needs no room."""
        failed = request.failed_pairs
        suspects = {endpoint for pair in failed for endpoint in (pair.prefill, pair.decode)}
        tried = {(pair.prefill, pair.decode) for pair in failed}
        prefills = self._by_load(snapshot, snapshot.prefills, last=suspects)
        if request.prefilled_on in snapshot.pairs_from and request.prefilled_on not in suspects:
            prefills.insert(0, request.prefilled_on)  # a resume then waits for no prefill, but only for the push
        for prefill in prefills:
            allowed = [pair for pair in snapshot.pairs_from[prefill] if request.may_answer_on(pair.decode)]
            working = [] if request.avoids(prefill) else self._working(allowed, now)
            if untried := [pair for pair in working if (prefill, pair.decode) not in tried]:
                return self._draw(snapshot, [pair for pair in untried if pair.decode not in suspects] or untried, now)
        return None

    def unpaired_decode(self, snapshot: Snapshot) -> Endpoint | None:
        """Returns a decode endpoint that has no prefill endpoint, but only once all paired ones are much busier.

        A rollout leaves such endpoints for a while. Serving unsplit on them is better than leaving them idle.
        """
        if not snapshot.unpaired_decodes or not snapshot.decodes_by_group:
            return None
        idlest = self._least_loaded(self.sample(snapshot.unpaired_decodes))
        is_needed = all(
            mean_requests(decodes) >= overload_threshold([idlest]) or not any(map(has_room, decodes))
            for decodes in map(self.sample, snapshot.decodes_by_group.values())
        )
        return idlest if is_needed and has_room(idlest) else None

    def single_endpoint(self, candidates: HashOrder, affinity: Affinity, needs_room: bool) -> Endpoint:
        """Returns the conversation's endpoint, or else the least loaded one. Raises Busy if all are full."""
        if preferred := preferred_decode(affinity, candidates, 0):
            return preferred
        if free := [endpoint for endpoint in self.sample(candidates.endpoints) if not needs_room or has_room(endpoint)]:
            return self._least_loaded(free)
        raise Busy

    def quick_pairs(self, snapshot: Snapshot, source: Endpoint, now: float) -> list[Pair]:
        """Returns its pairs that work, less those that this router has just seen to be slow, unless that is all.

        A pair that the plan calls slow stays, and the score weighs its cost. A few milliseconds more on a link are no
        reason to leave an engine idle, and users' pushes are what shows the operator that the link has healed.
        """
        row = snapshot.stand_ins if source.role is Role.DECODE else snapshot.pairs_from
        working = self._working(row.get(source, []), now)
        return [pair for pair in working if pair.health.slow_until <= now] or working

    def _least_loaded(self, endpoints: Sequence[Endpoint]) -> Endpoint:
        return min(endpoints, key=lambda endpoint: (endpoint.requests, self._chance.random()))

    def sample(self, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """The best of a few drawn at random is nearly as good as the best of all."""
        return endpoints if len(endpoints) <= SAMPLE else self._chance.choices(endpoints, k=SAMPLE)

    def _by_load(
        self, snapshot: Snapshot, prefills: Sequence[Endpoint], last: Collection[Endpoint] = ()
    ) -> list[Endpoint]:
        overloaded, draw = self._overloaded_groups(snapshot), self._chance.random
        return sorted(prefills, key=lambda p: (p in last, p.pairing_group in overloaded, p.handoff_tokens, draw()))

    def _overloaded_groups(self, snapshot: Snapshot) -> set[PairingGroup]:
        """Returns the groups whose decode endpoints are much busier than those of the quietest group."""
        if len(snapshot.decodes_by_group) < 2:
            return set()
        groups = {group: self.sample(decodes) for group, decodes in snapshot.decodes_by_group.items()}
        threshold = overload_threshold(min(groups.values(), key=mean_requests))
        return {group for group, decodes in groups.items() if mean_requests(decodes) >= threshold}

    def _working(self, pairs: list[Pair], now: float) -> list[Pair]:
        """Returns the pairs that work. Those that the plan quarantines are a last resort, since it may be stale."""
        working = [pair for pair in pairs if pair.health.works(now, self._probing)]
        return [pair for pair in working if pair.state is not PairState.QUARANTINED] or working

    def _draw(self, snapshot: Snapshot, pairs: list[Pair], now: float) -> Pair:
        """Draws two pairs by the plan's weights, and takes the one whose decode endpoint has less load.

        It leaves the plan for a pair whose load is less by a clearly larger ratio than its link is slower. Ratios hold
        on any fabric, and at any number of streams. A pair that this router has just seen to be slow has no weight, and
        nor has one whose decode endpoint is ahead of its siblings.
        """

        def load(pair: Pair) -> float:
            handoffs = pair.decode.handoff_tokens / snapshot.typical_tokens if snapshot.typical_tokens else 0
            return IDLE_LOAD + pair.decode.requests + LOAD_OF_A_HANDOFF * handoffs

        def burden(pair: Pair) -> float:
            return load(pair) * pair.cost * (pair.health.slowdown if pair.health.slow_until > now else 1)

        weights = [0 if pair.health.slow_until > now else pair.weight for pair in pairs]
        if pairs[0].decode.siblings:
            even = [0 if is_ahead_of_siblings(pair.decode) else each for pair, each in zip(pairs, weights, strict=True)]
            weights = even if any(even) else weights
        if not any(weights):
            return min(pairs, key=lambda pair: (burden(pair), self._chance.random()))
        planned = min(self._chance.choices(pairs, weights, k=2), key=load)
        other = min((pair for pair in pairs if load(pair) < load(planned)), key=burden, default=planned)
        return other if WORTH_LEAVING_THE_PLAN * burden(other) < burden(planned) else planned
