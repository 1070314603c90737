"""Runs the operator.

Each change that `observe` sees adds its resource to the `work_queue`. On the replica that holds the `lease`, workers
take resources from that queue and `reconcile` them. Beside them, `rounds` runs each resource's periodic jobs: the check
for lost pods; `load_round`, which writes the autoscaler's counts into the status; `pairing_round`, which publishes the
pairing plan, and finds the due repairs in the same metrics; `check_round`, which checks a new revision's engines; and
`start_round`, which follows starts and adapters. None touches a pod or a StatefulSet. `main` wires these together.
"""
