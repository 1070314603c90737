"""Reads Kubernetes' quantities, such as 500m and 64Gi.

The official client's parser puts no bound on an exponent, and takes text that Kubernetes refuses, such as NaN.
"""

import re
from fractions import Fraction
from functools import lru_cache

FORM = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))(?:([KMGTPE]i|[numkMGTPE])|[eE]([-+]?\d+))?")
UNITS = {unit: Fraction(1000) ** power for power, unit in enumerate([*"num", "", *"kMGTPE"], -3)}
UNITS |= {f"{letter}i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", 1)}
MOST_EXPONENT = 64


@lru_cache(maxsize=1024)
def parse_quantity(quantity: str | float) -> Fraction:
    """One with an absurd exponent gives a number that is merely too large, or too small."""
    if not (parts := FORM.fullmatch(str(quantity).strip())):
        raise ValueError(f"{quantity!r} is not a quantity")
    number, unit, exponent = parts.groups("")
    return Fraction(number) * UNITS[unit] * Fraction(10) ** max(-MOST_EXPONENT, min(int(exponent or 0), MOST_EXPONENT))


def whole_number(quantity: str | float) -> int:
    """For bytes and devices."""
    return int(parse_quantity(quantity))
