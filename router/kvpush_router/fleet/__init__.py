"""Which endpoints and pairs exist, and how they are.

`discovery` learns the endpoints' addresses and the plan from Kubernetes. `monitor` polls each address for its identity,
and `prober` tests each pair with synthetic requests. The other modules hold state and do no I/O: the scheduler reads
them through a `snapshot.Snapshot`.
"""
