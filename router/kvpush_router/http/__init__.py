"""HTTP in and out.

`server` takes a request, finds its tenant among the `key_files`, and reads its body within the `limits`. `reply` writes
the answer. `monitoring` has the router's own routes.
"""
