"""Holds a new revision's unsplit answers against the last good one's."""

import random
from statistics import median

from kvpush_common.verify import comparison
from kvpush_common.verify.checker import TOKEN_IDS, longest_prompt_for
from kvpush_common.verify.engines import Engine, new_id

LENGTHS = (8, 20, 50, 100, 200, 500, 1000)


async def how_answers_differ(old: Engine, new: Engine) -> str | None:
    """Raises EngineFailed.

    Another vLLM has other kernels, whose rounding no run of one engine shows. So it takes most of the prompts, and a
    difference that is too large to be noise.
    """
    distances = []
    for length in LENGTHS:
        prompt = random.choices(TOKEN_IDS, k=longest_prompt_for(length, old, new))
        distances.append(comparison.distance(await old.answer(prompt, new_id()), await new.answer(prompt, new_id())))
    if (usual := median(distances)) <= comparison.MOST_NOISE:
        return None
    names = f"{new.client.name} answers otherwise than {old.client.name}"
    return f"{names}, though the weights are the same. Log probabilities differ by {usual:.2f}."
