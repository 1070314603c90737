"""HTTP in and out.

`server` takes a request on one of the `routes`, and checks its key with `auth`. `request` reads its `body` with the
route's codec, and `relay` passes the answer back. Whatever differs between the four APIs is in `codecs`.
"""
