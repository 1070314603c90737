"""One request in vLLM's scheduler, as the handoff sees it. It does not import vLLM."""

import hashlib
from array import array

from kvpush_connector.handoff.messages import Prompt
from kvpush_connector.vllm_adapter.protocols import HasPrompt, VllmRequest

RUNNING = "RUNNING"
STOPPED = "FINISHED_STOPPED"
COMPLETE = ("FINISHED_LENGTH_CAPPED", STOPPED)  # its one token may be a stop


class Request:
    def __init__(self, raw: VllmRequest) -> None:
        self.raw, self.id = raw, raw.request_id  # `raw` is for the adapter's own use

    def take_transfer_params(self) -> dict[str, object]:
        """Removes and returns the `kv_transfer_params`, so that vLLM's own code never sees them unchecked."""
        params, self.raw.kv_transfer_params = self.raw.kv_transfer_params, None
        return params if isinstance(params, dict) else {}

    @property
    def prompt_tokens(self) -> int:
        return self.raw.num_prompt_tokens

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
