"""What an endpoint says about its work and its speed. It is asked for with its identity.

Routers read it to place requests, and the operator to size each role.
"""

from typing import Annotated

import msgspec

LOAD_QUERY = "load"  # in the query of the identity route
FREEZE_SECONDS = 0.2  # a longer pause in a stream is one that its reader notices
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
    prompt_seconds: Seconds = 0.0  # that prompts have added to its steps
    frozen_seconds: Seconds = 0.0  # those of them that came after the first `FREEZE_SECONDS` of a step


class Sessions(msgspec.Struct, frozen=True):
    """The conversations that have had a follow-up here, and a request lately. See `engine.cache_ledger`."""

    tokens: Count = 0  # that they need in its cache, without what they share
    likely_tokens: Count = 0  # the same, with each by its chance of another request. First requests count here too


class LoadReport(msgspec.Struct, frozen=True):
    """Each time is None until it is learned. `step_time` makes a model from them."""

    step_seconds: Seconds | None = None  # with the present batch, less the time for its tokens
    seconds_per_token: Seconds | None = None  # of a prompt, at `position`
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
    position: Count = 0  # the mean, of its latest prompts' tokens
    seconds_per_pair: Seconds = 0.0  # of a prompt's token and one before it
    seconds_per_context_token: Seconds | None = None  # that a step reads for a stream
    step_age_seconds: Seconds = 0.0  # since `step_seconds` was last measured
    token_age_seconds: Seconds = 0.0  # likewise, `seconds_per_token`
    prompt_pairs: Count = 0  # that go with `prompt_tokens`
    running_seconds: Seconds = 0.0  # for which its present step has worked on those
    coming_context_tokens: Count = 0  # of the `coming_streams`
    push_seconds_per_token: Seconds | None = None  # of its latest large pushes, to any peer
    sessions: Sessions = Sessions()
    cut_off_from: tuple[str, ...] = ()  # the endpoints from which it can move no prefix now
