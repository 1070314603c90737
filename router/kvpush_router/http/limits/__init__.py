"""Bounds what clients can cost the router, in memory and in the event loop's time.

`connections` and `unclaimed` act before any handler does. `upload` receives a body, and `parser` has it parsed without
stalling the streams that are running. All of them take turns by the `loop_budget`.
"""
