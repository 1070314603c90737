"""A vLLM plugin that keeps statistics on under `--disable-log-stats`. It runs with any connector, on any vLLM.

Push metrics and requests' timings travel with vLLM's statistics, and pairing depends on them. vLLM collects statistics
whenever a plugin wants them, so the flag then only silences its log lines.
"""

from vllm.v1.metrics.loggers import StatLoggerBase


class KeepsStatisticsOn(StatLoggerBase):
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def record(self, *args: object, **kwargs: object) -> None:
        pass

    def log_engine_initialized(self) -> None:
        pass
