"""Tells people what the router has done. Nothing here changes how a request is served.

A request's facts go into its `record`, and its moments into a `timeline`. When it has ended, `report` makes its log
line, `metrics` and `tracing` from those. `attempt_log` reports each attempt as it ends.
"""
