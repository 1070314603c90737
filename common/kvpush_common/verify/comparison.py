"""Judges whether two greedy answers differ by more than arithmetic would explain. A GPU is not bit-exact."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

LIKELIEST = 5  # tokens at each place of an answer
NOISE_FACTOR = 4
RUNS_FOR_AN_OUTLIER = 10  # of so many unsplit runs, the noisiest is left out
# These are differences of log probabilities.
FLOAT32_FLOOR, HALF_PRECISION_FLOOR = 0.002, 0.25  # two runs can agree exactly, and a third still round otherwise
HIGHEST_LIMIT = 2.0
MOST_NOISE = 1.0  # with more, noise could not be told from a wrong answer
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
    for ours, theirs, *tokens in zip(one.likeliest, other.likeliest, one.tokens, other.tokens, strict=False):
        worst = max(worst, _gap(ours, theirs), _gap(theirs, ours))
        if tokens[0] != tokens[1]:
            break
    return worst


def _gap(ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    """Compares one token's log probability with the other answer's.

    A token that is not listed there is at most as likely as the last one that is.
    """
    last = min(theirs.values())
    return max(abs(value - theirs[token]) if token in theirs else value - last for token, value in ours.items())


def noise_of(distances: Iterable[float]) -> float:
    """Estimates the noise from the distances between two unsplit runs. The largest tenth are left out as outliers."""
    ordered = sorted(distances, reverse=True)
    return ordered[len(ordered) // RUNS_FOR_AN_OUTLIER]


def limit_for(noise: float, dtype: str) -> float:
    floor = FLOAT32_FLOOR if dtype == "float32" else HALF_PRECISION_FLOOR
    return min(max(NOISE_FACTOR * noise, floor), HIGHEST_LIMIT)


def most_noise(own_noise: float, dtype: str, have_equal_ranks: bool) -> float:
    """How far two engines' unsplit answers may differ, given how far one engine differs from itself.

    Without this bound, an engine with wrong weights would pass as a noisy one. Engines with unequal tensor sizes add
    up their sums in another order, which one engine's own noise does not show.
    """
    return min(limit_for(own_noise, dtype), MOST_NOISE) if have_equal_ranks else MOST_NOISE


def is_wrong(distances: Sequence[float], limit: float) -> bool:
    """Judges several prompts of one length together, since noise has rare outliers, such as another MoE expert."""
    return 2 * sum(each > limit for each in distances) > len(distances) or max(distances) > limit + GROSS
