"""Measures real engines. `kvpush bench` starts a pod that runs the `agent`, and talks to it by `protocol`.

The agent puts each system in front of the engines: `routers` of its own, or a balancer. So the resource's routers need
no switch by which a request could choose its placement, and their keys, quotas, logs and alerts stay out of it. Its
`clients` are processes that each send their share of the `chats`. `results` sums up and compares what they saw.
"""
