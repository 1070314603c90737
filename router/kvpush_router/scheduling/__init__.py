"""Every rule about who serves a request. Nothing here does I/O or reads a clock, so a simulation can drive it.

Start at `scheduler`, which takes a request and a snapshot of the fleet, and returns a `placement`. It chooses endpoints
with `picker`, which weighs their `load` against the `affinity` of the prompt for their caches. A request that finds no
room waits in the `queue`. Each attempt's `outcome` is reported back to the scheduler, and `blame` decides whose fault
a failure was.

With objectives, `triage` has the last word. It weighs each `forecast`, which is made from an endpoint's `outlook`.
With tenants, `shares` says whose turn it is, and `backlog` keeps the waiting here and out of the engines.
`demand` decides nothing here: it keeps the counts from which the operator sizes the fleet.
"""
