"""Every measurement of one run, by row and by system."""

from collections import defaultdict
from statistics import median

ONE_ENGINE, PULL, STOCK_PUSH, KVPUSH = "one engine", "pull", "stock push", "kvpush"
ALWAYS_SPLIT, NEVER_SPLIT, VLLM_ROUTER = "kvpush, always split", "kvpush, never split", "vllm-router"
TWO_UNSPLIT = {f"two unsplit, {policy}": policy for policy in ("cache_aware", "power_of_two")}  # vllm-router's policies


class Results:
    def __init__(self) -> None:
        self.rows: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, row: str, system: str, figure: float) -> None:
        """Adds one repeat's figure."""
        self.rows[row][system].append(round(figure, 3))

    def of(self, row: str, system: str) -> float:
        """Returns one system's figures in a row. Raises KeyError for what was not run."""
        return median(dict(dict(self.rows)[row])[system])
