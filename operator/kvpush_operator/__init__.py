"""The operator: it turns each DisaggregatedInference into running engines and routers.

Each layer may import only those below it. Only `runtime` does I/O.

    runtime                       Watches, caches, elects a leader, and runs the reconcile and the loops.
    autoscaling                   How many engines each role needs.
    manifests, planning, pairing  What to create; the next rollout step and the status; the pairing plan.
    engines, revisions            Engines and their endpoints; the hashes that decide what restarts and what pairs.
    views                         Typed views of the Kubernetes objects that the planners read.
    api                           The resource's schema and rules.
"""
