"""One request in vLLM's scheduler, as the handoff sees it. It does not import vLLM."""

import hashlib
import logging
from array import array
from collections.abc import Sequence

import msgspec

from kvpush_connector.handoff.messages import CacheCounts, Prompt
from kvpush_connector.transfer_params import TransferParams
from kvpush_connector.vllm_adapter.protocols import HasPrompt, VllmRequest

RUNNING = "RUNNING"
QUEUED = ("WAITING", "PREEMPTED")
STOPPED = "FINISHED_STOPPED"
COMPLETE = ("FINISHED_LENGTH_CAPPED", STOPPED)  # its one token may be a stop


def read_transfer_params(given: object, request_id: str) -> TransferParams:
    """Bad ones are dropped. A resume stays one. So does a decode leg, which then fails for want of an address."""
    if not isinstance(given, dict):
        return TransferParams()
    try:
        return msgspec.convert(given, TransferParams)
    except ValueError as error:
        log_bad_params(request_id, error)
        return TransferParams(do_remote_prefill=bool(given.get("do_remote_prefill")), journal=given.get("journal"))


def log_bad_params(request_id: str, error: ValueError) -> None:
    logging.getLogger("vllm.kvpush").warning("kvpush: request %r has bad kv_transfer_params: %s", request_id, error)


class Request:
    def __init__(self, raw: VllmRequest) -> None:
        self.raw, self.id = raw, raw.request_id  # `raw` is for the adapter's own use
        self._prefill_stats = raw.prefill_stats  # which vLLM takes away just before the request ends

    def take_transfer_params(self) -> TransferParams:
        """Removes and returns the `kv_transfer_params`, so that vLLM's own code never sees them unchecked."""
        params, self.raw.kv_transfer_params = self.raw.kv_transfer_params, None
        return read_transfer_params(params, self.id)

    @property
    def prompt_tokens(self) -> int:
        return self.raw.num_prompt_tokens

    @property
    def block_hashes(self) -> Sequence[bytes]:
        """Of its whole blocks. The list grows with its answer."""
        return self.raw.block_hashes

    @property
    def scheduled_tokens(self) -> int:
        """Its prefix hit, and the tokens of every step so far, whether or not the step has ended."""
        return self.raw.num_computed_tokens

    @property
    def finished_tokens(self) -> int:
        """Its prefix hit, and the tokens of the steps whose output the scheduler has."""
        return self.raw.num_computed_tokens - self.raw.num_in_flight_tokens

    @property
    def output_tokens(self) -> int:
        return len(self.raw.output_token_ids)

    @property
    def cache_counts(self) -> CacheCounts | None:
        stats = self._prefill_stats
        return CacheCounts(stats.num_cached_tokens, stats.num_cache_creation_tokens) if stats else None

    def count_cached(self, counts: CacheCounts) -> None:
        """Sets what its usage will show, until its first output. vLLM would count all the KV that it receives."""
        if stats := self.raw.prefill_stats:
            stats.num_cached_tokens = min(counts.read, self.prompt_tokens)
            stats.num_cache_creation_tokens = min(counts.created, self.prompt_tokens - stats.num_cached_tokens)

    @property
    def is_queued(self) -> bool:
        """Whether it waits for blocks, and has none."""
        return str(self.raw.status) in QUEUED and not self.raw.num_computed_tokens

    @property
    def is_running(self) -> bool:
        return str(self.raw.status) == RUNNING

    @property
    def ended_with_just_its_prompt(self) -> bool:
        return str(self.raw.status) in COMPLETE and self.raw.num_computed_tokens == self.raw.num_prompt_tokens

    @property
    def is_placeholder(self) -> bool:
        """Whether this is a placeholder.

        vLLM sends one, with a made-up prompt, for a request that it rejected or whose client left early.
        """
        return self.raw.abort_immediately


def describe_prompt(raw: HasPrompt, variant: str = "") -> Prompt:
    """Returns the prompt's length and a digest of all that its KV depends on, beyond the pairing key."""
    tokens = raw.prompt_token_ids or ()
    context = (
        raw.lora_request and (raw.lora_request.lora_name, raw.lora_request.lora_path),
        [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in raw.mm_features or ()],
        raw.cache_salt,
    )
    digest = hashlib.sha256((ascii(context) + variant).encode() + b"\0")
    digest.update(array("q", tokens))
    return Prompt(len(tokens), digest.digest())
