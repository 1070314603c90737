"""Finds out how things are. It writes nothing to the cluster.

There are three sources: the `cache`, which `watches`, `resource_watch` and `warnings` fill; the `poller`, which makes
every periodic read of a pod; and `nodes`. From those, `reachability_check` finds which pods answer, and `gang_loop`
follows the engines that wait for several nodes. Each asks for a reconcile when its answer changes.
`observer` gathers all of that, and the checked spec from `specs`, into the inputs of one plan.
"""
