"""`make bench`. Systems take turns within each repeat, so that every ratio compares figures from the same minutes."""

from enum import StrEnum


class Part(StrEnum):
    ENGINES = "engines"
    ASYNC_ENGINES = "async-engines"  # the same, since async scheduling is the default
    SYNC_ENGINES = "sync-engines"
    FRAGMENTED = "fragmented"
    SHORT_STEPS = "short-steps"
    LONG_PROMPT = "long-prompt"
    ROUTER = "router"
    TRACE = "trace"
