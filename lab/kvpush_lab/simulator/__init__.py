"""The simulations that only the lab runs.

`operator` scales a fleet of `kvpush_capacity.simulator` with the real autoscaler, over a `day`. `pairing` stands apart.
It models only pushes and not steps, so that it can run hundreds of engines for the planner.
"""
