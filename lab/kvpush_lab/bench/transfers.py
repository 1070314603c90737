"""What NIXL's transfers cost for each request, from the engines' own metrics."""

from collections.abc import Sequence

from kvpush_lab.client import Scrape

# Each figure's metric, and the factor from that metric's unit to the figure's.
TRANSFER_FIGURES = {
    "Posting the descriptors, in ms": ("vllm:nixl_post_time_seconds_sum", 1e3),
    "The transfer, in ms": ("vllm:nixl_xfer_time_seconds_sum", 1e3),
    "Descriptors": ("vllm:nixl_num_descriptors_sum", 1),
    "MB transferred": ("vllm:nixl_bytes_transferred_sum", 1e-6),
}


def transfer_totals(engine_urls: Sequence[str]) -> dict[str, float]:
    """Sums each figure over a pair's engines. Only the one that starts a transfer reports it."""
    scrapes = [Scrape(url) for url in engine_urls]
    return {
        figure: factor * sum(scrape.total(metric) for scrape in scrapes)
        for figure, (metric, factor) in TRANSFER_FIGURES.items()
    }
