"""The routes, variables, metrics and types through which an engine and the rest of kvpush know each other.

Engines keep running through an upgrade of the operator, so no name here may change.
"""

import os
import secrets
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any, NewType

import msgspec

from kvpush_connector.adapter_report import MOST_ADAPTERS, Adapter
from kvpush_connector.cache_report import CacheReport
from kvpush_connector.load_report import LoadReport

IDENTITY_ROUTE = "/kvpush/identity"
PROGRESS_ROUTE = "/kvpush/progress/"  # GET, followed by a handoff's id
RELEASE_ROUTE = "/kvpush/release/"  # POST, followed by a handoff's id
RECEIPT_ROUTE = "/kvpush/receipt/"  # GET, followed by a request's id: its `Receipt` so far, or null
OPEN_REQUESTS_ROUTE = "/kvpush/requests"  # GET: how many bytes of its answer each open request has been sent
METRICS_ROUTE = "/kvpush/metrics"  # only our own series, cheap enough to read every second
GONE_ROUTE = "/kvpush/gone"  # POST a ContainerEnded
HAND_OVER_ROUTE = "/kvpush/hand-over"  # POST a HandOver
NO_ENDPOINT_STATUS = 204  # at the identity route of a pod that only lends its ranks to another pod's endpoint

# A group is an engine that takes more than one `vllm serve`. Each of its pods has a supervisor, at this port.
GROUP_PORT = 8100
ALIVE_ROUTE = "/kvpush/alive"  # the supervisor's. Unlike its /health, this passes during a drain
ENDED_WITH_PEER = "kvpush: ended with pod"  # starts the termination message of a container that was not at fault

# Each pod has a file server, at this port. See `files`.
FILES_PORT = 8099  # below `GROUP_PORT`, since a group uses those above
START_ROUTE = "/kvpush/start"  # the file server's. GET: a `Start`

PREFLIGHT_PASSED = "kvpush: preflight passed: "  # starts such a pod's termination message. An `Identity` follows

CONFIG_FLAG = "--kv-transfer-config"
ENGINE_NAME_VARIABLE = "KVPUSH_ENGINE_NAME"
POD_UID_VARIABLE = "KVPUSH_POD_UID"
PAIRING_KEY_VARIABLE = "KVPUSH_PAIRING_KEY"
EFAS_VARIABLE = "KVPUSH_EFAS"  # how many the pod was promised
TOPOLOGY_FILE_VARIABLE = "KVPUSH_TOPOLOGY_FILE"
COMMIT_VARIABLE = "KVPUSH_MODEL_COMMIT"  # the hub commit that the resource began with, once it is known
CACHE_VARIABLE = "KVPUSH_CACHE"  # a folder that outlives the container
SHAPE_VARIABLE = "KVPUSH_SHAPE"  # a group's `Shape`
FIRST_POD_HOST_VARIABLE = "KVPUSH_FIRST_POD_HOST"  # where its pods meet. {pod} stands for the first one's name
GROUP_PORT_VARIABLE = "KVPUSH_GROUP_PORT"  # for groups that share one network, outside Kubernetes
SIDE_CHANNEL_HOST_VARIABLE, SIDE_CHANNEL_PORT_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"
SIDE_CHANNEL_PORT = 5600
FILES_PORT_VARIABLE = "KVPUSH_FILES_PORT"  # likewise
PEERS_VARIABLE = "KVPUSH_PEERS"  # host names, with commas, that resolve to the pods from which it may copy files
ADAPTERS_FILE_VARIABLE = "KVPUSH_ADAPTERS_FILE"  # which lists each `WantedAdapter`
ADAPTERS_FOLDER_VARIABLE = "KVPUSH_ADAPTERS_FOLDER"  # for their files. It must be the same path in every pod
PREFLIGHT_VARIABLE = "KVPUSH_PREFLIGHT"  # with this the launcher only checks. See `preflight`
# A supervisor sets these for its servers.
GROUP_NAME_VARIABLE = "KVPUSH_GROUP_NAME"
GROUP_PROBLEM_VARIABLE = "KVPUSH_GROUP_PROBLEM_FILE"
SPAN_VARIABLE = "KVPUSH_SPAN"

PUSH_SECONDS_METRIC = "kvpush_push_seconds"
PUSH_BYTES_METRIC = "kvpush_push_bytes"
PUSH_TOKENS_METRIC = "kvpush_push_tokens"
PUSH_FAILURES_METRIC = "kvpush_push_failures"
EARLY_TOKENS_METRIC = "kvpush_early_push_tokens"
FIRST_TOKENS_METRIC = "kvpush_first_tokens_from_prefill"
MOVED_TOKENS_METRIC = "kvpush_moved_tokens"
PEER_SLOTS_METRIC = "kvpush_peer_slots_used"
QUARANTINED_BLOCKS_METRIC = "kvpush_quarantined_blocks"

COMMIT = "[0-9a-f]{40}"  # the form of a hub commit
MULTI_CONNECTOR = "MultiConnector"
CHUNKED_PUSH_SETTING = "push_while_prefilling"
SEND_QUEUE_SETTING = "send_queue_entries"
SHORTEST_HANG_SETTING = "shortest_hang_seconds"

# Far above the router's idle time, so that a busy engine never closes a connection as the router reuses it.
KEEP_ALIVE_SECONDS = 120

# An engine is what `replicas` counts: pods that start, roll and fail together. The operator manages engines.
EngineName = NewType("EngineName", str)
# An endpoint is one vLLM scheduler, with its own cache, identity and side channel. Requests and pushes go to
# endpoints. An engine has the name of its first pod, and so has its endpoint if it has only one. See `shape`.
EndpointName = NewType("EndpointName", str)
# A rank is one GPU's worker within an endpoint, numbered from 0. KV is written from rank to rank.
RankIndex = NewType("RankIndex", int)
Name = Annotated[str, msgspec.Meta(max_length=253)]


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"

    @property
    def kv_role(self) -> str:
        return "kv_producer" if self is Role.PREFILL else "kv_consumer"

    @staticmethod
    def of(kv_role: str) -> "Role":
        return Role.PREFILL if kv_role == Role.PREFILL.kv_role else Role.DECODE


class Connector(StrEnum):
    KV_PUSH = "KVPush"
    NIXL_PUSH = "NixlPush"
    NIXL_PULL = "NixlPull"

    @property
    def class_name(self) -> str:
        return f"{self}Connector"


class LaunchRefusal(StrEnum):
    """Why the launcher would not start vLLM. It ends with `kvpush: REFUSAL: TEXT`, which reaches the status."""

    UNSUPPORTED_VLLM = "UnsupportedVLLM"
    FABRIC_UNAVAILABLE = "FabricUnavailable"
    PODS_CANNOT_MEET = "PodsCannotMeet"
    MODEL_NOT_FOUND = "ModelNotFound"
    INVALID_FLAG = "InvalidFlag"
    INVALID_CONFIG = "InvalidConfig"


class Stage(StrEnum):
    """Where a starting engine is. The operator itself can tell the first two."""

    SCHEDULING = "Scheduling"
    IMAGE = "Image"
    WEIGHTS = "Weights"
    COMPILING = "Compiling"
    WARMING = "Warming"


class Start(msgspec.Struct, frozen=True):
    stage: Stage
    percent: Annotated[int, msgspec.Meta(ge=0, le=100)] | None = None  # of the weights, that are in the pod


class PushKind(StrEnum):
    """What a push can show: a small one the link's fixed cost, a large one its bandwidth, and a first one neither."""

    FIRST = "first"
    SMALL = "small"
    LARGE = "large"

    @staticmethod
    def of(tokens: int, has_met: bool) -> "PushKind":
        return PushKind.FIRST if not has_met else PushKind.SMALL if tokens <= 128 else PushKind.LARGE


class Progress(StrEnum):
    """How far an engine has got with its leg of a request."""

    UNKNOWN = "unknown"  # not there yet, or finished
    QUEUED = "queued"  # for room in its own cache or for its own step, which is no fault of the link
    HELD_BACK = "held_back"  # on prefill, until decode has room. See `engine.admission`
    PREFILLING = "prefilling"  # prefill has the prompt, and its steps advance
    WAITING = "waiting"  # for its KV
    RECEIVING = "receiving"  # its KV is arriving
    GENERATING = "generating"  # it has its KV, or has chosen to compute it
    MISMATCHED = "mismatched"  # the handoff has failed, because the two engines built different prompts


class Topology(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an engine's node is in the network."""

    node: Name | None = None
    zone: Name | None = None
    zone_id: Name | None = None
    network_layers: Annotated[tuple[Name, ...], msgspec.Meta(max_length=8)] = ()  # the broadest first


class Layout(msgspec.Struct, frozen=True):
    """How an engine cuts up its KV cache, which decides whom it can pair with. See `pair_rules`."""

    block_tokens: int
    chunk_tokens: int  # the most that one step computes
    max_tokens: int  # in a prompt and its answer together
    dtype: str
    window_tokens: int | None = None
    kv_heads: int | None = None  # none with MLA, where every rank holds the same KV
    has_state: bool = False  # of a Mamba or linear-attention layer
    mamba_groups: int | None = None
    has_gqa_draft: bool = False  # under an MLA model
    is_nvfp4: bool = False
    shared_settings: tuple[tuple[str, str], ...] = ()  # flags and their values, on which a pair must agree


class HttpOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """Those of vLLM's flags that only the server in front of the clients can honour. Routers do so in its place."""

    allowed_origins: tuple[str, ...] = ()
    allowed_methods: tuple[str, ...] = ("*",)
    allowed_headers: tuple[str, ...] = ("*",)
    allow_credentials: bool = False
    keep_alive_seconds: float = 0
    traces_endpoint: str | None = None
    traces_protocol: str = "grpc"


class Identity(msgspec.Struct, frozen=True):
    """What one endpoint says about itself at `IDENTITY_ROUTE`."""

    engine_id: str  # new at each start, since a restarted container keeps its name and address
    role: Role
    connector: Connector
    side_channel_host: str
    side_channel_port: int
    tensor_parallel_size: int
    pairing_key: str = ""
    kv_cache_tokens: int | None = None
    max_requests: int | None = None  # that it runs at once
    topology: Topology = Topology()
    problem: str | None = None  # why it should get no new requests
    backend: str | None = None  # NIXL's
    fabric_provider: str | None = None  # libfabric's, such as efa
    layout: Layout | None = None  # none for a stock connector on an unqualified vLLM
    is_draining: bool = False  # it finishes the requests that it has. `problem` is set too
    is_hung: bool = False  # it has work, and its steps do not advance. `problem` is set too
    keeps_journals: bool = False  # it can resume a stream. See `journal`
    stores_responses: bool = False  # so a stream of the Responses API belongs to this endpoint
    pipeline_parallel_size: int = 1
    group: EngineName | None = None  # its engine's name, if that is a group
    protocol_version: int | None = None  # of KVPush's side channel
    load: LoadReport | None = None  # only if it was asked for, and only with KVPush
    can_stand_in: bool = False  # a decode endpoint that also takes prefill's legs, and pushes their KV
    http: HttpOptions | None = None
    serves_alone: bool = False  # its `problem` keeps it from handoffs, but it can still serve unsplit
    key_fingerprint: str = ""  # of the internal key that its side channel needs
    has_sliding_window: bool | None = None  # that is shorter than its context. It is given on any vLLM
    weights: Name = ""  # a fingerprint of what it has loaded. See `weights`
    commit: Annotated[str, msgspec.Meta(pattern=rf"^{COMMIT}\Z")] | None = None  # of its model on the hub
    cache: CacheReport | None = None  # only if it was asked for, and its layout allows
    moves_prefixes: bool = False  # to and from other endpoints. See `handoff.moves`
    has_tier: bool = False  # so a prefix that it reports may be in the CPU's memory, from which none is moved
    answer_flags: str = ""  # a digest. Endpoints with the same one accept the same requests, and answer them alike
    adapters: Annotated[tuple[Adapter, ...], msgspec.Meta(max_length=5 * MOST_ADAPTERS)] = ()  # of model.adapters

    def has_other_weights_than(self, other: "Identity") -> bool:
        return bool(self.weights and other.weights and self.weights != other.weights)

    @property
    def name(self) -> EndpointName:
        return endpoint_name(self.engine_id)

    @property
    def engine(self) -> EngineName:
        """The engine that this endpoint belongs to."""
        return self.group or engine_name(self.engine_id)


class ContainerEnded(msgspec.Struct, frozen=True, tag=True):
    """Kubernetes reports that an engine's container has ended, so no write can come from it any more."""

    pod_uid: str
    finished_at: float


class Span(msgspec.Struct, frozen=True):
    """The pods of an endpoint that has several, in the order of their ranks."""

    addresses: tuple[str, ...]
    pod_uids: tuple[str, ...]
    first_port: int  # of those on which the core and its ranks talk

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


def own_span() -> Span | None:
    return msgspec.json.decode(os.environ.get(SPAN_VARIABLE, "null"), type=Span | None)


def can_stand_in(role: Role) -> bool:
    """Whether this KVPush endpoint is a decode endpoint that also takes prefill's legs.

    One that spans pods does not: prefill would then need proof from each of its pods before it counted as gone.
    """
    return role is Role.DECODE and own_span() is None


def side_channel(data_rank: int = 0) -> tuple[str, int]:
    """The host and port of an endpoint's side channel, from vLLM's variables. As in vLLM, each rank adds its number."""
    host = os.environ.get(SIDE_CHANNEL_HOST_VARIABLE, "127.0.0.1")
    return host, int(os.environ.get(SIDE_CHANNEL_PORT_VARIABLE, SIDE_CHANNEL_PORT)) + data_rank


def files_port() -> int:
    return int(os.environ.get(FILES_PORT_VARIABLE, FILES_PORT))


def mint_engine_id(name: str) -> str:
    return f"{name}.{secrets.token_hex(6)}"


def engine_name(engine_id: str) -> EngineName:
    """Returns the part of an engine id that survives a restart. In Kubernetes, that is the pod's name."""
    return EngineName(engine_id.rpartition(".")[0] or engine_id)


def endpoint_name(engine_id: str) -> EndpointName:
    """What vLLM calls an engine id names one endpoint. With data parallelism, the name ends in -dp and a rank."""
    return EndpointName(engine_name(engine_id))


def kv_transfer_config(
    connector: Connector, role: Role, backend: str, extra: dict[str, object] | None = None, offload_bytes: int = 0
) -> dict[str, object]:
    """Returns the value of vLLM's --kv-transfer-config, without the engine id, which the launcher adds."""
    config: dict[str, object] = {
        "kv_connector": connector.class_name,
        "kv_role": role.kv_role,
        "kv_load_failure_policy": "fail",  # "recompute" would hide a broken link
        "kv_connector_extra_config": {**(extra or {}), "backends": [backend]},
    }
    if connector is Connector.KV_PUSH:
        config["kv_connector_module_path"] = "kvpush_connector.engine.connector"
    if not offload_bytes:
        return config
    # The first connector that offers a request its KV gives it, so a handoff goes ahead of a part from the CPU's tier.
    tier = {"cpu_bytes_to_use": offload_bytes}
    offloader = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": tier}
    both = {"kv_connector": MULTI_CONNECTOR, "kv_connector_extra_config": {"connectors": [config, offloader]}}
    return {name: config[name] for name in ("kv_role", "kv_load_failure_policy")} | both


def handoff_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a --kv-transfer-config that describes the connector which hands KV off."""
    is_multi = config.get("kv_connector") == MULTI_CONNECTOR
    return config["kv_connector_extra_config"]["connectors"][0] if is_multi else config
