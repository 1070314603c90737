"""Every rule about who serves a request. Nothing here does I/O or reads a clock, so the simulator drives it as it is.

Start at `scheduler`. It gives each request a `handle`, which says whether to place it, let it wait in the `queue`, or
refuse it. With tenants, `fair_share` orders that queue.

`placer` has the one path by which a `placement` is chosen: `candidates`, then `filters`, then a `score`.
- The first candidate is the *usual* placement. `picker` finds it from the plan, the prompt's `affinity` for caches, and
  the `load` that this router has sent.
- The `latency_model` predicts what each would mean, from each endpoint's `load_estimate`.
- Objectives bring the score of `slo_policy`, and let candidates cross roles. Tenants bring the dispatch limit.

Filters and scores need load reports, which routers ask for only with objectives or tenants. Without those, and for any
retry, the usual placement is taken as it is. So a limit has one of three places:
- in `filters`, if it only matters with objectives or tenants;
- in `load.has_room`, if every new request must wait for it. That sees only this router's counts, and retries skip it;
- in the engine, if nothing at all may pass it: a `stoppage` in the connector's `Engine.identity` takes the engine out
  of every router's snapshot. The operator then reports it as unwell.

Each attempt's `outcome` is reported on the handle, and `blame` decides whose fault a failure was. `demand` decides
nothing here: it keeps the counts from which the operator sizes the fleet.
"""
