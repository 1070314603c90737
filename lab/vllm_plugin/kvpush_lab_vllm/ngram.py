"""N-gram speculation for the CPU runner, which has none. It always samples greedily.

The drafting and the checking of drafts are the lab's. vLLM's scheduler and the connector see real drafts, acceptances
and rejections.
"""

from itertools import accumulate
from typing import Any

import torch
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.logprob import compute_topk_scores

from kvpush_lab_vllm.runner import LabRunner

NO_DRAFT = -1
TOP_LOGPROBS = 20  # the most that a request may ask for; the API server keeps as many as it did


class NgramRunner(LabRunner):
    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        """A request with drafts runs its newest token, followed by them.

        With async scheduling, the scheduler only leaves room for drafts, and takes the last ones to have been accepted.
        """
        states, self._to_check = self.req_states, []
        for name, slot in zip(batch_req_state.req_ids, batch_req_state.idx_mapping_np, strict=True):
            room = len(scheduler_output.scheduled_spec_decode_tokens.get(name, ()))
            self._to_check.append((self._draft(self._history(slot)) + [NO_DRAFT] * room)[:room])
            if states.total_len[slot] > states.prefill_len[slot]:
                states.num_computed_tokens[slot] = states.total_len[slot] - 1
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        for slot, end, drafts in zip(batch.idx_mapping_np, batch.query_start_loc_np[1:], self._to_check, strict=True):
            if drafts:
                inputs = torch.tensor([self._history(slot)[-1], *drafts]).clamp(min=0)
                batch.input_ids[end - len(inputs) : end] = inputs
        return batch

    @torch.inference_mode()
    def finish_step(self, grammar_output: Any) -> Any:
        step = self.execute_model_state
        self.execute_model_state: Any = None
        batch = step.input_batch
        kept = [self._check_drafts(batch, row, step.hidden_states) for row in range(batch.num_reqs)]
        sampled, logits = [each.argmax(dim=-1).tolist() for each in kept], torch.cat(kept)
        self._drafted = {
            name: self._draft(self._history(slot))
            for name, slot, tokens in zip(batch.req_ids, batch.idx_mapping_np, sampled, strict=True)
            if tokens
        }
        output = ModelRunnerOutput(req_ids=batch.req_ids, sampled_token_ids=sampled)
        starts = list(accumulate(map(len, sampled), initial=0))
        output.logprobs = compute_topk_scores(logits, TOP_LOGPROBS, logits.argmax(dim=-1), starts).tolists()
        output.kv_connector_output = self.kv_connector.post_forward(step.finished_req_ids)
        return output

    def take_draft_token_ids(self) -> Any:
        return DraftTokenIds(list(self._drafted), list(self._drafted.values()))

    def _check_drafts(self, batch: Any, row: int, hidden_states: torch.Tensor) -> torch.Tensor:
        """Adds a request's new tokens to its history, and returns their logits: none while it is in its prompt."""
        states, slot, drafts = self.req_states, batch.idx_mapping_np[row], self._to_check[row]
        end = batch.query_start_loc_np[row + 1]
        logits = self.model.compute_logits(hidden_states[end - len(drafts) - 1 : end])
        states.num_computed_tokens[slot] = batch.seq_lens[row]
        if batch.seq_lens[row] < states.prefill_len[slot]:
            return logits[:0]
        best, accepted = logits.argmax(dim=-1), 0
        while accepted < len(drafts) and drafts[accepted] == best[accepted]:
            accepted += 1
        room = states.all_token_ids[slot, states.total_len[slot] :][: accepted + 1]
        room[:] = best[: len(room)]
        states.total_len[slot] += len(room)
        states.last_sampled_tokens[slot] = best[accepted]
        states.num_computed_tokens[slot] -= len(drafts) - accepted
        return logits[: accepted + 1]

    def _history(self, slot: int) -> list[int]:
        return self.req_states.all_token_ids[slot, : self.req_states.total_len[slot]].tolist()

    def _draft(self, history: list[int]) -> list[int]:
        """Guesses that the newest token will be followed by what followed it the last time."""
        earlier = [place for place, token in enumerate(history[:-1]) if token == history[-1]]
        return history[earlier[-1] + 1 :][: self.vllm_config.num_speculative_tokens] if earlier else []
