"""A request as the scheduler sees it: what its body says, and what has been tried for it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvpush_connector.handoff.messages import Anchors
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.affinity import Affinity
from kvpush_router.scheduling.placement import Reason
from kvpush_router.scheduling.prefixes import NO_PREFIX, Prefix

if TYPE_CHECKING:
    from kvpush_router.scheduling.latency_model import Option


@dataclass(slots=True)
class RequestFacts:
    """What a codec reads from a request. It is the same in form for all four APIs."""

    tokens: int  # an estimate of the prompt's length
    prefix: Prefix = NO_PREFIX
    generates: bool = True  # false for routes such as /tokenize, which need no room in a cache
    can_split: bool = True
    can_resume: bool = False  # it is a stream of one sequence, which another endpoint could go on with
    may_be_stored: bool = False  # by an engine whose Responses store is on
    is_background: bool = False  # the engine goes on with it after it has answered the call
    stored_id: str | None = None  # the id of an earlier request, if this one needs what that one's endpoint stored
    tenant: str = ""  # empty without tenants
    priority: int = 0
    prompts: int = 1
    sequences: int = 1  # over all its prompts
    most_answer_tokens: int | None = None  # of each of those, if the request says
    cites_media: bool = False  # by uuid alone, so only an endpoint that has been sent that media can serve it
    model: str = ""

    def tokens_within(self, most_tokens: int) -> int:
        """Its prompts' tokens, given that no engine takes a prompt of more than that."""
        return min(self.tokens, most_tokens * self.prompts)


@dataclass(slots=True)
class RequestState:
    """The scheduler's notes on one request, kept across its attempts."""

    facts: RequestFacts
    affinity: Affinity
    unsplit_reason: Reason | None  # why it should not be split, or why its last handoff failed
    arrived_at: float = 0.0
    anchors: Anchors | None = None  # none for a batch of prompts
    is_owed: bool = False  # it came when its tenant had had less than its share, and had no other request waiting
    option: "Option | None" = None  # what was predicted for its latest placement
    failed_pairs: list[Pair] = field(default_factory=list)
    avoided: list[Endpoint] = field(default_factory=list)
    doubted: list[Endpoint] = field(default_factory=list)  # the siblings of lost endpoints, which are a last resort
    unsplit_failures: int = 0
    prefilled_on: Endpoint | None = None  # where its prompt is probably still cached
    resumes_from: Endpoint | None = None  # set once its stream has begun
    # `parts` writes these.
    is_for_canary: bool | None = None
    canary: str = ""  # the name of the one that it counts for
    adapter_version: str = ""
    # The evidence that `blame` keeps.
    suspects: list[tuple[Pair, Reason]] = field(default_factory=list)
    unexplained_errors: int = 0
    suspicion: int = 0

    @property
    def cached_share(self) -> float:
        """Of its prompt, that was sent before. That is its history, or as much as some endpoint is known to have."""
        return self.affinity.shared_tokens / max(1, self.facts.tokens)

    @property
    def is_retry(self) -> bool:
        return bool(self.failed_pairs or self.avoided or self.resumes_from or self.suspicion)

    def forget_failures(self) -> None:
        """Lets it start afresh. The suspicion on it stays."""
        self.failed_pairs, self.avoided, self.doubted, self.unsplit_failures = [], [], [], 0
        self.unsplit_reason = None if self.unsplit_reason and self.unsplit_reason.is_fallback else self.unsplit_reason

    def avoids(self, endpoint: Endpoint) -> bool:
        return endpoint in self.avoided or endpoint in self.doubted

    def has_failed_on(self, endpoint: Endpoint) -> bool:
        return self.avoids(endpoint) or any(endpoint in (pair.prefill, pair.decode) for pair in self.failed_pairs)

    def may_answer_on(self, endpoint: Endpoint) -> bool:
        if self.resumes_from and not endpoint.can_go_on_from(self.resumes_from):
            return False
        return not self.avoids(endpoint)
