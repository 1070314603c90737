"""The resource's spec. No field may ever be removed, and each one's docstring is what `kubectl explain` shows."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from kvpush_common.quantity import whole_number
from kvpush_common.router_contract import TENANT_NAME
from kvpush_connector.adapter_report import MOST_ADAPTERS
from kvpush_connector.contract import Connector, Role
from kvpush_connector.shape import Shape
from kvpush_operator.api.autoscaling import MOST_REPLICAS, Autoscaling, Objectives, RoleAutoscaling
from kvpush_operator.api.base import (
    DNS_NAME,
    Bool,
    FreeForm,
    Int,
    LabelValue,
    ObjectName,
    OpenPart,
    Part,
    Quantity,
    Strings,
)
from kvpush_operator.api.pod_template import PodTemplate
from kvpush_operator.api.profiles import GPU_RESOURCE, NODE_GPUS, PROFILES, Backend, Profile, ProfileName
from kvpush_operator.api.rollout import Rollout

# None of these admits "$(", which Kubernetes would expand, or a leading "-", which vLLM would read as a flag.
MOST_ROUTERS = 64
_PATH = r"(/[A-Za-z0-9_][-A-Za-z0-9_.+=@]*)*/?"
_HUB_NAME = r"[A-Za-z0-9_][-A-Za-z0-9_.]*"
MODEL_URI = rf"^(hf://{_HUB_NAME}(/{_HUB_NAME})?|s3://[a-z0-9][-a-z0-9.]+{_PATH}|pvc://{DNS_NAME}{_PATH})$"
_WORD = r"^[A-Za-z0-9_][-A-Za-z0-9_./:@+]*$"
Word = Annotated[str, Field(max_length=253, pattern=_WORD)]
ServedName = Annotated[str, Field(max_length=253, pattern=rf"{_WORD}|^[^-$\x00-\x20\x7f][^$\x00-\x1f\x7f]*$")]

Origin = Annotated[str, Field(max_length=300, pattern=r"^(\*|[a-z][-+.a-z0-9]*://[-_.:a-z0-9\[\]]+)$")]
Args = Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=128)]


class SecretKeyRef(Part):
    name: ObjectName
    """A Secret in the resource's namespace."""
    key: Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")]
    """The key within that Secret."""


class SecretName(Part):
    name: ObjectName
    """A Secret in the resource's namespace."""


class EnvVar(Part):
    name: Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$")]
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: FreeForm | None = None
    """Where its value comes from, as in a container's env."""


Env = Annotated[list[EnvVar], Field(max_length=128)]


class Adapter(Part):
    name: Word
    """What clients give as the request's model."""
    uri: Annotated[str, Field(max_length=1024, pattern=MODEL_URI)]
    """Where its files are, as in model.uri. A claim must be one that the engines already mount."""
    revision: Word | None = None
    """As model.revision. To take new weights from the same uri, change it."""


class Model(Part):
    uri: Annotated[str, Field(max_length=1024, pattern=MODEL_URI)]
    """Where the weights are: hf://org/name, s3://bucket/path or pvc://claim/path."""
    revision: Word | None = None
    """A hub commit, tag or branch, which is resolved only once. Elsewhere, any tag: change it with the files."""
    served_names: Annotated[list[ServedName], Field(max_length=16)] = []
    """The model's names in the API. The default is the hub repository, or the last part of the path."""
    token_secret_ref: SecretKeyRef | None = None
    """A Hugging Face token, for gated or private models."""
    cache_claim_name: ObjectName | None = None
    """A PersistentVolumeClaim that keeps hub downloads and vLLM's compile cache. All engines mount it."""
    adapters: Annotated[list[Adapter], Field(max_length=MOST_ADAPTERS)] = []
    """LoRA adapters, which change with no restart. They need --enable-lora in engine.args."""

    @property
    def scheme(self) -> str:
        return self.uri.partition("://")[0]

    @property
    def location(self) -> str:
        return self.uri.partition("://")[2].rstrip("/")

    @property
    def names(self) -> list[str]:
        return self.served_names or [self.location if self.scheme == "hf" else self.location.rpartition("/")[2]]


class Engine(Part):
    image: Annotated[str, Field(max_length=512, pattern=r"^[!-~]+$")]
    """An unmodified vLLM image with NIXL, and with the EFA libraries for the LIBFABRIC backend."""
    args: Args = []
    """Flags for `vllm serve` in both roles. Those that prefill and decode must agree on belong here."""
    env: Env = []
    """Environment variables for both roles."""
    service_account_name: ObjectName | None = None
    """The engines' ServiceAccount: for example, one that may read the S3 bucket."""
    image_pull_secrets: Annotated[list[SecretName], Field(max_length=16)] = []
    """Secrets for pulling the images of engine and router pods."""
    pod_template: PodTemplate = PodTemplate()
    """Merged into the pods of both roles. The engine's container is named vllm."""
    restart_token: Annotated[str, Field(max_length=253)] | None = None
    """Any text, such as a date. Changing it rolls every engine, and gives them the running operator's connector."""


class Parallelism(Part):
    tensor: Annotated[Int, Field(ge=1, le=64)] = 1
    """GPUs that share each layer. An engine has tensor x pipeline x data GPUs, on as few nodes as hold them."""
    pipeline: Annotated[Int, Field(ge=1, le=16)] = 1
    """Stages, each with some of the layers. Only prefill may have more than one."""
    data: Annotated[Int, Field(ge=1, le=128)] = 1
    """Endpoints in each engine, each with its own requests and cache. Only for mixture-of-experts models."""
    expert: Bool = False
    """Give each GPU some whole experts, in place of a slice of every expert."""


class RoleHardware(Part):
    profile: ProfileName | None = None
    """The kind of node for this role. The default is hardware.profile."""
    gpus_per_node: Annotated[Int, Field(ge=1, le=NODE_GPUS)] = NODE_GPUS
    """The most GPUs that one pod may take. An engine that needs more has several pods."""


class KVOffload(Part):
    cpu: Quantity | None = None
    """Memory in each pod for KV that no longer fits on the GPUs, such as 64Gi. It is added to the pod's request."""


class Resources(Part):
    requests: dict[str, Quantity] = {}
    """Replace the profile's requests, name by name."""
    limits: dict[str, Quantity] = {}
    """Replace the profile's limits, name by name."""


class RoleSpec(Part):
    replicas: Annotated[Int, Field(ge=0, le=MOST_REPLICAS)] | None = None
    """How many engines. Unset means 1; with 0, the other role serves alone. With autoscaling, only to begin with."""
    autoscaling: RoleAutoscaling | None = None
    """Lets kvpush set the count from the load."""
    parallelism: Parallelism = Parallelism()
    """How one engine spreads over GPUs."""
    hardware: RoleHardware = RoleHardware()
    """The nodes that this role runs on."""
    kv_offload: KVOffload = KVOffload()
    """A second, larger tier for the prefix cache."""
    args: Args = []
    """Flags for `vllm serve` in this role only, after engine.args."""
    env: Env = []
    """Environment variables for this role only."""
    resources: Resources = Resources()
    """Each pod's resources, where they should differ from the profile's."""
    pod_template: PodTemplate = PodTemplate()
    """Merged into this role's pods, after engine.podTemplate."""
    drain_timeout_seconds: Annotated[Int, Field(ge=0, le=86400)] = 120
    """How long a stopping engine may take to finish its requests."""

    @property
    def shape(self) -> Shape:
        sizes = self.parallelism
        return Shape.on_nodes(sizes.tensor, sizes.pipeline, sizes.data, self.hardware.gpus_per_node)

    @property
    def gpus(self) -> int:
        """In each engine: one for each rank, unless its pods ask for another number."""
        shape = self.shape
        return shape.pods * (whole_number(self.resources.limits.get(GPU_RESOURCE, 0)) or shape.pod_ranks)

    @property
    def offload_bytes(self) -> int:
        """In each pod."""
        return whole_number(self.kv_offload.cpu or 0)

    @property
    def is_wide(self) -> bool:
        """Whether its engines are more than one pod's tensor group with one cache."""
        return self.shape.is_group or self.parallelism.pipeline > 1 or bool(self.offload_bytes)


class Hardware(Part):
    profile: ProfileName = ProfileName.P5EN
    """The kind of node. It sets node selection, EFAs, CPU and memory for each GPU, and the transfer backend."""


class Placement(Part):
    zone: LabelValue | None = None
    """The zone's name, such as us-west-2a."""
    zone_id: Annotated[LabelValue | None, Field(alias="zoneID")] = None
    """The zone's ID, such as usw2-az1, which is the same in every AWS account."""


class ExtraConfig(OpenPart):
    backends: list[str] | None = None
    """Refused: use kvTransfer.backend."""
    bidirectional_kv_xfer: Annotated[Bool | None, Field(alias="bidirectional_kv_xfer")] = None
    """Refused if true: KV travels only from prefill to decode."""


class KVTransfer(Part):
    connector: Connector = Connector.KV_PUSH
    """KVPush, or a stock one of vLLM's, for comparison or an unqualified vLLM. Those cannot split a sliding window."""
    backend: Backend | None = None
    """NIXL's backend. The default comes from the hardware profile."""
    push_while_prefilling: Bool = True
    """With KVPush, write each chunk's KV while the next is computed. If false, write it all when prefill has ended."""
    extra_config: ExtraConfig = ExtraConfig()
    """More settings for the connector: vLLM's kv_connector_extra_config."""


class PairingPolicy(StrEnum):
    LATENCY = "Latency"
    TOPOLOGY = "Topology"
    UNIFORM = "Uniform"


class Pairing(Part):
    policy: PairingPolicy = PairingPolicy.LATENCY
    """What a pair costs: its measured push Latency, its distance in the network's Topology, or a Uniform amount."""
    probes_per_minute: Annotated[Int, Field(ge=0, le=6000)] = 60
    """Each router's budget for re-measuring idle, avoided and failed pairs. 0 also turns warming off."""


class RouterService(Part):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    port: Annotated[Int, Field(ge=1, le=65535)] = 8000
    """The port that clients use."""
    labels: Strings = {}
    """Labels for the Service."""
    annotations: Strings = {}
    """Annotations for the Service: for example, a load balancer's settings."""
    load_balancer_class: Annotated[str, Field(max_length=317)] | None = None
    """The load balancer's implementation, with type LoadBalancer."""


class Tenant(Part):
    name: Annotated[str, Field(max_length=253, pattern=TENANT_NAME)]
    """Its entry in the Secret. The keys of apiKeySecretRef belong to the tenant named default."""
    weight: Annotated[Int, Field(ge=1, le=10_000)] = 1
    """Its share of the tokens, beside the others' weights, while several tenants want more than there is."""
    tokens_per_minute: Annotated[Int, Field(ge=1, le=2_000_000_000)] | None = None
    """Its tokens of prompts and answers a minute, over all routers. More get 429. An overrun is paid back later."""
    max_concurrent_requests: Annotated[Int, Field(ge=1, le=1_000_000)] | None = None
    """The most requests that it may have open at once, over all routers, queued ones included. More get 429."""


class Cors(Part):
    allowed_origins: Annotated[list[Origin], Field(max_length=64)] | None = None
    """Origins such as https://chat.example.com, or * for all. Unset, they are the engines' --allowed-origins."""


class Router(Part):
    replicas: Annotated[Int, Field(ge=0, le=MOST_ROUTERS)] = 2
    """How many router pods."""
    service: RouterService = RouterService()
    """The Service in front of the routers. It has the resource's name."""
    api_key_secret_ref: SecretKeyRef | None = None
    """Keys, one a line, of which clients must present one on every route that engines serve. It is read live."""
    tenant_keys_secret_ref: SecretName | None = None
    """Each entry of this Secret is a tenant, and holds its keys, one a line. Tenants share the engines fairly."""
    tenants: Annotated[list[Tenant], Field(max_length=256)] = []
    """The tenants' weights and quotas. One that is not listed has the weight 1, and no quota."""
    isolate_tenant_caches: Bool = True
    """Keeps tenants out of each other's prefix cache, so that response times show none what another has sent."""
    tls_secret_ref: SecretName | None = None
    """A Secret with tls.crt and tls.key. The Service's port then serves HTTPS. It is read live."""
    cors: Cors = Cors()
    """Which web pages may call the API from a browser."""
    fallback_policy: Literal["Local", "Fail"] = "Local"
    """What happens when no pair can serve a request: Local serves it on one engine, and Fail answers 503."""
    roles: Literal["Flexible", "Fixed"] = "Flexible"
    """Flexible lets any engine take any part of a request. Fixed keeps prompts on prefill and answers on decode."""
    min_remote_prefill_tokens: Annotated[Int, Field(ge=0)] | None = None
    """If set, a request with fewer uncached tokens is not split. Without objectives, any other is."""
    max_queued_requests: Annotated[Int, Field(ge=0, le=100_000)] = 4096
    """How many requests may wait in each router for room on an engine. More get 429."""
    queue_timeout_seconds: Annotated[Int, Field(ge=1, le=3600)] = 120
    """How long a request may wait for room before it gets 429, or for sleeping engines before it gets 503."""
    resume_streams: Bool = True
    """A stream goes on elsewhere when its engine is lost. If false, it ends with an error event."""
    drain_timeout_seconds: Annotated[Int, Field(ge=0, le=86400)] = 1800
    """How long a stopping router may take to finish its requests. It exits sooner, once it is idle."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """At info there is a line for each request, and warning turns those off. No level logs a prompt or a key."""
    pod_template: PodTemplate = PodTemplate()
    """Merged into the router's pods. Its container is named router."""


class Recovery(Part):
    lost_node_seconds: Annotated[Int, Field(ge=1, le=86400)] = 60
    """An engine on an unreachable node is replaced once no router has reached it for this long."""
    stuck_pod_seconds: Annotated[Int, Field(ge=1, le=86400)] = 600
    """How long a pod may be unable to start before a node drain stops waiting for it, and the resource is Stalled."""
    quarantine_seconds: Annotated[Int, Field(ge=1, le=86400)] = 300
    """An engine that has held a tenth of its cache for a silent peer for this long is drained and restarted."""


class NetworkPolicy(Part):
    enabled: Bool = True
    """Whether engines accept connections only from kvpush's own pods and metricsFrom."""
    metrics_from: Annotated[list[FreeForm], Field(max_length=16)] = []
    """NetworkPolicy peers that may scrape the engines. They can read only /metrics and /health."""


class Spec(Part):
    model: Model
    """The model to serve."""
    engine: Engine
    """The vLLM engines of both roles."""
    prefill: RoleSpec = RoleSpec()
    """The engines that read prompts and push their KV cache."""
    decode: RoleSpec = RoleSpec()
    """The engines that receive the KV cache and write the answers."""
    hardware: Hardware = Hardware()
    """The nodes that engines run on."""
    placement: Placement = Placement()
    """The one zone that all engines run in. The default is wherever they first serve."""
    kv_transfer: KVTransfer = KVTransfer()
    """How the KV cache travels."""
    pairing: Pairing = Pairing()
    """How prefill engines are paired with decode engines."""
    router: Router = Router()
    """The OpenAI-compatible front door."""
    objectives: Objectives = Objectives()
    """With either set, routers serve as many requests on time as they can, and put first those that can be."""
    autoscaling: Autoscaling = Autoscaling()
    """A budget that the autoscaled roles share, and scaling to zero."""
    rollout: Rollout = Rollout()
    """How engines are replaced after an edit."""
    recovery: Recovery = Recovery()
    """How long kvpush waits before it acts on a fault."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """Who may reach the engines."""
    suspend: Bool = False
    """Drains every engine and frees its GPUs, keeping the counts. The router answers 503."""

    def role(self, role: Role) -> RoleSpec:
        return self.prefill if role is Role.PREFILL else self.decode

    def desired(self, role: Role) -> int:
        replicas = self.role(role).replicas
        return 0 if self.suspend else 1 if replicas is None else replicas

    def fewest(self, role: Role) -> int:
        """The engines that the role has at least while it serves. That is its count, unless it is autoscaled."""
        scaling = self.role(role).autoscaling
        return max(1, scaling.min_replicas) if scaling and not self.suspend else self.desired(role)

    @property
    def has_one_role(self) -> bool:
        """Whether it is unsplit on purpose."""
        return sum(bool(self.desired(role) or self.role(role).autoscaling) for role in Role) == 1 and not self.suspend

    @property
    def profile(self) -> Profile:
        return PROFILES[self.hardware.profile]

    def profile_of(self, role: Role) -> Profile:
        return PROFILES[self.profile_name_of(role)]

    def profile_name_of(self, role: Role) -> ProfileName:
        return self.role(role).hardware.profile or self.hardware.profile

    @property
    def backend(self) -> Backend:
        return self.kv_transfer.backend or self.profile_of(Role.PREFILL).backend  # a rule makes decode's the same
