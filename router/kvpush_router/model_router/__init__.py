"""`kvpush model-router`: passes each request on to the resource that serves the model which its body names.

An HTTPRoute cannot read a body, so several models need this to share one base URL. Nor can it fail over. So if several
resources serve one model, as in two zones, a request that one cannot serve goes to the next. Keys and quotas stay with
each resource's routers. It has the same bounds on what a client can cost as they have.

`server` reads each request, `keys` asks the resources about its key, and `forwarding` sends it on, in the order that
`backends` gives.
"""
