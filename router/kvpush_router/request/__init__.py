"""Sends a request where the scheduler has placed it.

A `generation` is one request's life: its `attempts`, and the `relay` that passes its answer on. An attempt is either
unsplit (`attempt`) or a `handoff`, whose two `legs` are sent in the order that the connector's own module in
`strategies` sets. `deadlines` says how long a handoff waits. `client` makes each HTTP call, through the `http_pool`, as
one of the `waits` that the fleet or `dead_connections` may cut short. A stream is read as a `marked_stream`, whose
steps go into the `journal` from which a later attempt resumes it. The `history` of the attempts fills the request's
record.
"""
