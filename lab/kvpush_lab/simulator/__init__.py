"""A seeded simulation of serving a trace. The scheduler, the load meter and the autoscaler are the real ones.

`engine` stands in for vLLM on a hardware profile, step by step, with its `prefix_cache`. `router` puts the real
scheduler in front of engines, and runs each `handoff`. `balancer` stands in for vllm-router, the unsplit baseline. A
`fleet` of them runs a trace by the clock of `events`, and `operator` scales it.

`pairing` stands apart. It models only pushes and not steps, so that it can run hundreds of engines for the planner.
"""
