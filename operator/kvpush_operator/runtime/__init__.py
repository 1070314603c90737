"""All of the operator's I/O.

`watches` fills the `cache`, and adds each changed resource to the `work_queue`. On the replica that holds the `lease`,
workers take resources from that queue and `reconcile` them, while `pairing_loop` keeps each one's plan up to date,
and `reach_loop` replaces the pods of lost nodes. `main` wires these together.
"""
