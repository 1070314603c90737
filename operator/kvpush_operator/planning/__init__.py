"""Decides what to do about a resource, and what to say about it. It does no I/O. The pairing plan is in `pairing`.

`observed` holds what is running. From that, `rollout` plans the next step, `problems` explains the pods that are stuck,
and `status` sums it all up.
"""
