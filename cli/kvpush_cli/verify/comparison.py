"""Judges whether two greedy answers differ by more than arithmetic would explain. A GPU is not bit-exact."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

NOISE_FACTOR = 4
# These are differences of log probabilities.
FLOAT32_FLOOR, HALF_PRECISION_FLOOR = 0.002, 0.25  # two runs can agree exactly, and a third still round otherwise
MOST_NOISE = 1.0  # with more, a wrong answer could hide in it
GROSS = 3.0  # above the limit by this much, one answer is proof enough


@dataclass(frozen=True)
class Answer:
    tokens: Sequence[str]
    likeliest: Sequence[Mapping[str, float]]  # at each place, a few tokens and their log probabilities


def distance(one: Answer, other: Answer) -> float:
    """The largest difference in a log probability, up to the first place where the answers part.

    They may part at a near tie with nothing wrong, and after that they answer different prompts.
    """
    worst = 0.0
    for place, (ours, theirs) in enumerate(zip(one.likeliest, other.likeliest, strict=False)):
        worst = max(worst, _gap(ours, theirs), _gap(theirs, ours))
        if one.tokens[place] != other.tokens[place]:
            break
    return worst


def _gap(ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    """A token that they do not list is at most as likely as the last that they do."""
    last = min(theirs.values())
    return max(abs(value - theirs[token]) if token in theirs else value - last for token, value in ours.items())


def limit_for(noise: float, dtype: str) -> float:
    """`noise` is the largest distance between two unsplit runs of one prompt."""
    return max(NOISE_FACTOR * noise, FLOAT32_FLOOR if dtype == "float32" else HALF_PRECISION_FLOOR)


def is_wrong(distances: Sequence[float], limit: float) -> bool:
    """For several prompts of one length. Noise has rare outliers, as when a mixture picks another expert."""
    return 2 * sum(each > limit for each in distances) > len(distances) or max(distances) > limit + GROSS
