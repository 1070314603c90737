"""Checks that split answers equal unsplit ones. `kvpush verify` runs it, and the operator does for each new revision.

It plays the router itself, so that it can choose the pair. It has one prompt under way at a time, and gives each a
cache salt of its own, so it is safe beside users' requests and can neither read nor poison their cached prefixes.

It does not use vLLM 0.36's KV checksums. Those must be turned on when both engines start, and then cost every request,
while this checks engines as they run.
"""
