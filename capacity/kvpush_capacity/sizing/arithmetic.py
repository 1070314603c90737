"""Rough rates of one endpoint, from means alone. They choose what to simulate, and are never reported."""

import numpy as np

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.hardware import Hardware
from kvpush_capacity.rate_search import GOOD_SHARE
from kvpush_capacity.step_cost import attention_pairs
from kvpush_capacity.traces.load import Load

USABLE = 0.85  # of an endpoint's time, of its cache, and of the objective for each token
SAMPLE = 4000  # requests


class Arithmetic:
    """Each rate is in requests a second, and is 0 if even an idle endpoint would miss an objective."""

    def __init__(self, load: Load, objectives: Objectives) -> None:
        some = load.requests[:: 1 + len(load.requests) // SAMPLE]
        self._load, self._objectives = load, objectives
        self._new = np.array([each.traced.prompt_tokens - each.old_tokens for each in some])
        self._pairs = np.array([attention_pairs(it.old_tokens, new) for it, new in zip(some, self._new, strict=True)])
        answers = [each.traced.answer_tokens for each in some]
        contexts = [each.traced.prompt_tokens + each.traced.answer_tokens / 2 for each in some]
        self._context = float(np.average(contexts, weights=answers))

    def prompts(self, hardware: Hardware) -> float:
        mean, slow = self._prompt_seconds(hardware)
        return max(0, min(USABLE, 1.2 * (1 - slow / self._objectives.ttft_seconds))) / mean

    def answers(self, hardware: Hardware) -> float:
        return self._answers_beside(hardware, 0)

    def whole_requests(self, hardware: Hardware) -> float:
        return min(self.prompts(hardware), self._answers_beside(hardware, self._prompt_seconds(hardware)[0]))

    def _prompt_seconds(self, hardware: Hardware) -> tuple[float, float]:
        """Returns the mean that a prompt adds to the steps, and what a slow one takes alone."""
        step = hardware.step
        fixed = step.fixed + step.all_experts
        seconds = self._new * (step.per_token + fixed / hardware.chunk_tokens) + self._pairs * step.per_attention_pair
        return max(1e-6, float(seconds.mean())), fixed + float(np.quantile(seconds, GOOD_SHARE))

    def _answers_beside(self, hardware: Hardware, prompt_seconds: float) -> float:
        """Tries batches of each size. A session also holds its room during its pauses, and the long ones count most."""
        best, answer_tokens = 0.0, self._load.answer_tokens
        for streams in np.geomspace(1, hardware.max_requests, 60).tolist():
            context = streams * self._context
            step_seconds = hardware.step.mean_seconds(streams, context, context)
            rate = streams / (answer_tokens * step_seconds + streams * prompt_seconds)
            if streams > 1 and step_seconds > USABLE * self._objectives.tpot_seconds * (1 - rate * prompt_seconds):
                break
            held = context + 2 * rate * self._load.pause_seconds * self._context
            if step_seconds <= self._objectives.tpot_seconds:
                best = max(best, rate * min(1, USABLE * hardware.cache_tokens / held))
        return best
