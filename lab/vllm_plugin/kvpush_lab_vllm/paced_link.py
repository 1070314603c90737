"""Holds each NIXL write back until a modelled link would have carried it.

A profiled model has a real model's cache in tokens, but only a few bytes for each, which loopback would move far too
soon. The write itself is late, and not just the news of its end, because decode's notification travels with it.
"""

import time
from typing import Any


def install(seconds_per_block: float) -> None:
    """The model must have one layer and one rank, so that a write has one descriptor for each block."""
    from vllm.distributed.nixl_utils import NixlWrapper

    prepare, post, check = NixlWrapper.make_prepped_xfer, NixlWrapper.transfer, NixlWrapper.check_xfer_state
    due: dict[int, float] = {}  # by the id of each handle that has not been posted
    idle_at = 0.0

    def prepare_and_book(agent: Any, operation: str, ours: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal idle_at
        handle = prepare(agent, operation, ours, sources, *args, **kwargs)
        due[id(handle)] = idle_at = max(idle_at, time.monotonic()) + seconds_per_block * len(sources)
        return handle

    def post_when_due(agent: Any, handle: Any, *args: Any) -> str:
        if time.monotonic() < due.get(id(handle), 0):
            return "PROC"
        due.pop(id(handle), None)
        return post(agent, handle, *args)

    def check_or_post(agent: Any, handle: Any) -> str:
        return (post_when_due if id(handle) in due else check)(agent, handle)

    NixlWrapper.make_prepped_xfer = prepare_and_book
    NixlWrapper.transfer, NixlWrapper.check_xfer_state = post_when_due, check_or_post
