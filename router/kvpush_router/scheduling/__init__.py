"""Every rule about who serves a request. Nothing here does I/O or reads a clock, so the simulator drives it as it is.

Start at `scheduler`. It gives each request a `handle`, which says whether to place it, let it wait in the `queue`, or
refuse it. With tenants, `fair_share` orders that queue, and a `quota` may keep a request from coming in at all.

`placer` has the one path by which a `placement` is chosen: `candidates`, then `filters`, then a `score`.
- The `cache_index` says which endpoints have how much of the prompt, which is its `affinity`.
- The `latency_model` predicts what each candidate would mean, from each endpoint's `load_estimate`.
- The score is the least delay. Objectives replace it with that of `slo_policy`.
- `heirs` chooses who takes over from an endpoint that drains.

Filters and scores need load reports, which stock connectors do not make. Without those, and for any retry, the *usual*
placement is taken. `picker` finds that from the plan, the affinity, and the `load` that this router has sent. So a
limit has one of three places:
- in `filters`, if it needs a prediction;
- in `load.has_room`, if it must hold with any connector. That sees only this router's counts, and retries skip it;
- in the engine, if nothing at all may pass it: a `stoppage` in the connector's `Engine.identity` takes the engine out
  of every router's snapshot. The operator then reports it as unwell.

Each attempt's `outcome` is reported on the handle, and `blame` decides whose fault a failure was. `demand` decides
nothing here: it keeps the counts from which the operator sizes the fleet.
"""
