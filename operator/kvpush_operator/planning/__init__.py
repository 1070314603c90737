"""Decides what to do about a resource, and what to say about it. It does no I/O. The pairing plan is in `pairing`.

`observed` holds what is running, and `reach` which of that answers. From those, `rollout` plans the next step,
`budgets` says what a drain must leave, `problems` explains stuck pods, and `readiness` and `status` sum it all up.
`placing` keeps the pods of one engine together.
"""
