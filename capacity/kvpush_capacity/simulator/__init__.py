"""A seeded simulation of serving a trace. The scheduler and the load meter are the real ones.

`engine` stands in for vLLM on some hardware, step by step, with its `prefix_cache`. `router` puts the real scheduler in
front of engines, and runs each `handoff`. `unsplit` is the baseline. A `fleet` of them runs a trace by the clock of
`events`.
"""
