"""What an endpoint says about its work and its speed. It is asked for with its identity.

Routers read it to aim at the objectives, and the operator to size each role.
"""

from typing import Annotated

import msgspec

LOAD_QUERY = "load"  # in the query of the identity route
MOST_STREAMS = 16  # that a report describes

Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Stream(msgspec.Struct, frozen=True, array_like=True):
    """How far an answer has come since its first token."""

    tokens: Count
    seconds: Seconds


class Totals(msgspec.Struct, frozen=True):
    """Counts since the endpoint started."""

    prompt_tokens: Count = 0  # that it has been asked to compute
    answer_tokens: Count = 0  # after each answer's first
    answer_steps: Count = 0  # that made those. With speculation, one step makes several
    answers: Count = 0  # that have ended


class LoadReport(msgspec.Struct, frozen=True):
    """Each time is None until it is learned. `step_time` makes a model from them."""

    step_seconds: Seconds | None = None  # with the present batch, less the time for its tokens
    seconds_per_token: Seconds | None = None
    prompt_tokens: Count = 0  # that it has yet to compute, less those that it expects to find cached
    held_tokens: Count = 0  # the room that its requests have in its cache, or are waiting for
    coming_streams: Count = 0  # requests that it will answer, and that have no token yet
    streams: Count = 0
    some_streams: Annotated[tuple[Stream, ...], msgspec.Meta(max_length=MOST_STREAMS)] = ()  # evenly spread by age
    unread_seconds: Seconds = 0.0  # for how long it has been in a step. Requests sent meanwhile are not counted yet
    totals: Totals = Totals()
    uncached_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0  # of the tokens in its latest prompts
    least_step_seconds: Seconds | None = None  # the quickest that its steps have been, which is with next to no batch
    prefill_leg_tokens: Count = 0  # the part of `held_tokens` that is for prompts whose answers run elsewhere
