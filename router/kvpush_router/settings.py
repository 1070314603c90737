"""What a router can be told, and the limits that it keeps. This module is cheap to import."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kvpush_connector.contract import Connector
from kvpush_connector.internal_key import InternalKey

MAX_BODY_BYTES = 64 * 2**20  # after decompression
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 4_000_000  # enough for the longest prompt of token ids
MAX_JSON_FIELDS = 250_000  # enough for a logit bias on every token
MAX_FIELD_NAME_BYTES = 4 * 2**20  # all of them together
MAX_OPTION_BYTES = 4096  # of a field such as `n` or `max_tokens`, which the router reads or rewrites
MAX_MESSAGE_VALUES = 50_000  # JSON values in a conversation's messages; a request with more is not split
MAX_SEQUENCES = 2**14  # of one request, over all its prompts. vLLM allows as many for each of them
MAX_COPIED_TOKENS = 2**24  # since an engine copies a prompt and its options for each further sequence
MAX_HEADER_BYTES = 16 * 2**10
MAX_HEADERS = 128
MAX_QUEUED_BYTES = 256 * 2**20  # however large the memory budget is made
SHORT_PROMPT_TOKENS = 256  # see docs/results.md
LEAST_PATIENCE_SECONDS = 0.25  # for a first token with no objective, even if no request may wait in the queue


class FallbackPolicy(StrEnum):
    LOCAL = "Local"
    FAIL = "Fail"


class Roles(StrEnum):
    FLEXIBLE = "Flexible"
    FIXED = "Fixed"


class Quota(NamedTuple):
    """One tenant's, over all routers."""

    tokens_per_minute: int | None = None
    max_concurrent_requests: int | None = None


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    connector: Connector = Connector.KV_PUSH  # of engines that serve no identity
    fallback_policy: FallbackPolicy = FallbackPolicy.LOCAL
    roles: Roles = Roles.FLEXIBLE
    min_remote_prefill_tokens: int | None = None
    api_key: str | None = None
    max_queued_requests: int = 4096
    queue_seconds: float = 120  # in the router's queue, for room for a large body, and in an engine's queue
    handoff_seconds: float = 5  # the fixed part of each deadline
    engine_silence_seconds: float = 10  # after which an engine's requests are given up
    probes_per_minute: float = 60  # 0 also turns warming off
    drain_seconds: float = 1800  # it exits sooner, once it is idle
    resume_streams: bool = True
    resume_seconds: float = 10  # how long a stream waits for an engine that can resume it
    body_memory_mib: int = 192  # for all the bytes that are being read, held and sent
    client_stall_seconds: float = 30  # after which a client that neither reads nor uploads is cut off
    ttft_seconds: float | None = None  # the objectives: for the first token, and for the mean time of the others
    tpot_seconds: float | None = None
    api_key_file: Path | None = None  # of keys, one a line. It is read again whenever it changes
    tenant_keys_folder: Path | None = None  # of such files, each named after its tenant
    tenant_weights: Mapping[str, int] = field(default_factory=dict, hash=False)
    tenant_quotas: Mapping[str, Quota] = field(default_factory=dict, hash=False)
    isolate_tenant_caches: bool = True
    # Unless they are set, these three are as the engines' own flags say.
    allowed_origins: tuple[str, ...] | None = None
    keep_alive_seconds: float | None = None
    traces_endpoint: str | None = None

    internal_key: InternalKey | None = None  # opens the engines, and the router's own internal routes
    tls_cert_file: Path | None = None  # with the next, it makes `port` serve HTTPS
    tls_key_file: Path | None = None
    monitoring_port: int | None = None  # serves only the router's own routes, always as plain HTTP

    @property
    def has_objectives(self) -> bool:
        return bool(self.ttft_seconds or self.tpot_seconds)

    @property
    def long_wait_seconds(self) -> float:
        """After which a queued request must get its turn, if it is to be served before the queue's timeout."""
        return self.queue_seconds / 4

    @property
    def patience_seconds(self) -> float:
        """How long a first token may take."""
        return self.ttft_seconds or max(self.long_wait_seconds, LEAST_PATIENCE_SECONDS)

    @property
    def has_tenants(self) -> bool:
        return self.tenant_keys_folder is not None

    @property
    def short_prompt_tokens(self) -> int:
        """With fewer uncached tokens than this, a request is not split."""
        return SHORT_PROMPT_TOKENS if self.min_remote_prefill_tokens is None else self.min_remote_prefill_tokens

    @property
    def has_probes(self) -> bool:
        return bool(self.probes_per_minute)

    @property
    def may_cross_roles(self) -> bool:
        """Whether the score may put any part of a request on any engine. A threshold that is set decides in its place,
        unless there are objectives to meet."""
        return self.roles is Roles.FLEXIBLE and (self.min_remote_prefill_tokens is None or self.has_objectives)
