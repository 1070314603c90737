"""HTTP in and out.

`server` takes a request on one of the `routes`, and finds its tenant among the `key_files`. `parsing` reads its `body`
with the route's codec, `reply` passes the answer back, and `report` says how it went. Whatever differs between the APIs
is in `codecs`.
"""
