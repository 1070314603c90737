"""A seeded simulation of serving a trace. The scheduler, the load meter and the autoscaler are the real ones.

`engine` stands in for a paced vLLM, step by step, and `router` for a router. A `fleet` of them runs a trace by the
clock of `events`, and `operator` scales it.
"""
