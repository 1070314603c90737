"""Sends a request where the scheduler has placed it.

A `generation.Generation` owns all of one request's attempts. An attempt is either unsplit (`attempt`) or a `handoff`,
whose two `legs` are sent in the order that the connector's own module in `strategies` sets. `deadlines` says how long a
handoff waits, and `client` makes each HTTP call, through the `http_pool`. A stream is read as a `marked_stream`, whose
steps go into the `journal` from which a later attempt resumes it. What happened goes into the request's `record`, and
its `timeline`.
"""
