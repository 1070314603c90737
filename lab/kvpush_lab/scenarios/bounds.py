"""What a figure should be: a comparison, and a number."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {"==": operator.eq, "<=": operator.le, ">=": operator.ge}
Bounds = Mapping[str, tuple[str, float]]


def is_within(figure: object, bound: tuple[str, float]) -> bool:
    return figure is not None and COMPARISONS[bound[0]](figure, bound[1])
