"""The series that an engine adds to its own /metrics."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

import msgspec
from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from kvpush_connector import contract
from kvpush_connector.contract import PushKind
from kvpush_connector.handoff.messages import Outcome

IDLE_PEER_SECONDS = 600
BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

MetricUpdate = tuple[str, object]  # a kind, and its value
LEASE_EXPIRED: MetricUpdate = ("lease_expired", None)  # for a series of vLLM's own


@dataclass(frozen=True)
class PushRecord:
    peer_engine_id: str
    succeeded: bool
    seconds: float = 0.0
    size: int = 0
    tokens: int = 0
    is_first: bool = False


class PushMetrics(Collector):
    """The series for each peer.

    Those of a peer that is gone or long silent are dropped. Silence is judged at each scrape, because an idle engine
    has no steps in which to do that.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        peer = ["peer", "peer_engine_id"]
        labels = [*peer, "kind"]
        self._seconds = Histogram(
            contract.PUSH_SECONDS_METRIC, "Time to push one request's KV.", labels, buckets=BUCKETS, registry=None
        )
        self._bytes = Counter(contract.PUSH_BYTES_METRIC, "KV bytes pushed.", labels, registry=None)
        self._failures = Counter(contract.PUSH_FAILURES_METRIC, "Pushes that failed.", peer, registry=None)
        self._tokens = Counter(contract.PUSH_TOKENS_METRIC, "The tokens that those bytes hold.", labels, registry=None)
        self.peer_slots = Gauge(contract.PEER_SLOTS_METRIC, "Peers that a rank has met since its start.", registry=None)
        self.handoffs = Counter("kvpush_handoffs", "Handoffs ended, as this engine saw it.", ["outcome"], registry=None)
        self.quarantined = Gauge(
            contract.QUARANTINED_BLOCKS_METRIC, "KV blocks that a write may still touch.", registry=None
        )
        self.early_tokens = Counter(
            contract.EARLY_TOKENS_METRIC, "Tokens whose push began while prefill still ran.", registry=None
        )
        self.first_tokens = Counter(
            contract.FIRST_TOKENS_METRIC, "Answers that began with the token that prefill sampled.", registry=None
        )
        self.moves = Counter("kvpush_moves", "Moves of a cached prefix to this engine.", ["outcome"], registry=None)
        self.moved_tokens = Counter(contract.MOVED_TOKENS_METRIC, "The tokens that those brought.", registry=None)
        for outcome in Outcome:
            self.handoffs.labels(outcome)
            self.moves.labels(outcome)
        self._clock = clock
        self._last_seen: dict[str, float] = {}
        self._lock = threading.RLock()  # vLLM serves /metrics from another thread

    def record(self, push: PushRecord) -> None:
        labels = _labels(push.peer_engine_id)
        with self._lock:
            if push.peer_engine_id not in self._last_seen:
                self._forget(lambda engine_id: contract.engine_name(engine_id) == labels[0])
                self._failures.labels(*labels)
                for family, kind in itertools.product((self._seconds, self._bytes, self._tokens), PushKind):
                    family.labels(*labels, kind)
            self._last_seen[push.peer_engine_id] = self._clock()
            if push.succeeded:
                kind = PushKind.of(push.tokens, has_met=not push.is_first)
                self._seconds.labels(*labels, kind).observe(push.seconds)
                self._bytes.labels(*labels, kind).inc(push.size)
                self._tokens.labels(*labels, kind).inc(push.tokens)
            else:
                self._failures.labels(*labels).inc()

    def forget(self, peer_engine_id: str) -> None:
        with self._lock:
            self._forget(peer_engine_id.__eq__)

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            self._forget(lambda engine_id: self._clock() - self._last_seen[engine_id] > IDLE_PEER_SECONDS)
            families = (
                self._seconds,
                self._bytes,
                self._tokens,
                self._failures,
                self.early_tokens,
                self.first_tokens,
                self.handoffs,
                self.moves,
                self.moved_tokens,
                self.quarantined,
                self.peer_slots,
            )
            metrics = [metric for family in families for metric in family.collect()]
        for metric in metrics:
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
        return metrics

    def _forget(self, is_gone: Callable[[str], bool]) -> None:
        for engine_id in list(filter(is_gone, self._last_seen)):
            del self._last_seen[engine_id]
            self._failures.remove(*_labels(engine_id))
            for family, kind in itertools.product((self._seconds, self._bytes, self._tokens), PushKind):
                family.remove(*_labels(engine_id), kind)


def _labels(engine_id: str) -> tuple[str, str]:
    return contract.engine_name(engine_id), engine_id


PUSH_METRICS = PushMetrics()  # the API server's own


class MetricUpdates:
    """Changes to the series above. They travel from the engine's other processes to its API server as plain data."""

    def __init__(self) -> None:
        self.items: list[MetricUpdate] = []

    def take(self) -> list[MetricUpdate]:
        items, self.items = self.items, []
        return items

    def record_push(self, push: PushRecord) -> None:
        self.items.append(("push", asdict(push)))

    def record_early_tokens(self, tokens: int) -> None:
        self.items.append(("early_tokens", tokens))

    def record_first_token(self) -> None:
        self.items.append(("first_token", None))

    def record_outcome(self, outcome: Outcome) -> None:
        self.items.append(("outcome", str(outcome)))

    def record_move(self, outcome: Outcome) -> None:
        self.items.append(("move", str(outcome)))

    def record_moved_tokens(self, tokens: int) -> None:
        self.items.append(("moved_tokens", tokens))

    def record_expired_lease(self) -> None:
        self.items.append(LEASE_EXPIRED)

    def record_gone(self, engine_id: str) -> None:
        self.items.append(("gone", engine_id))

    def record_peer_slots(self, used: int) -> None:
        self.items.append(("peer_slots", used))

    def record_quarantined(self, blocks: int) -> None:
        self.items.append(("quarantined", blocks))


def apply_update(update: MetricUpdate) -> None:
    match update:
        case "push", fields:
            PUSH_METRICS.record(msgspec.convert(fields, PushRecord))
        case "early_tokens", int(tokens):
            PUSH_METRICS.early_tokens.inc(tokens)
        case "first_token", _:
            PUSH_METRICS.first_tokens.inc()
        case "outcome", str(outcome):
            PUSH_METRICS.handoffs.labels(outcome).inc()
        case "move", str(outcome):
            PUSH_METRICS.moves.labels(outcome).inc()
        case "moved_tokens", int(tokens):
            PUSH_METRICS.moved_tokens.inc(tokens)
        case "gone", str(engine_id):
            PUSH_METRICS.forget(engine_id)
        case "peer_slots", int(used):
            PUSH_METRICS.peer_slots.set(used)
        case "quarantined", int(blocks):
            PUSH_METRICS.quarantined.set(blocks)
