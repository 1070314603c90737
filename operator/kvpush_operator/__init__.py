"""The operator: it turns each DisaggregatedInference into running engines and routers.

A reconcile *observes*, then *plans* in one pure function, then *acts*. Start at `runtime.reconcile`. Each layer may
import only those below it, and only the first three do I/O.

    runtime              Elects a leader, and runs the reconcile, the autoscaler and the pairing planner.
    act                  Carries out a plan's actions.
    observe              Watches the cluster, polls the pods, and caches what it sees.
    autoscaling          How many engines each role needs.
    plan                 What to write, and which pods to remove; and the status.
    manifests, pairing   What the children look like; the pairing plan.
    engines, revisions   Engines and their endpoints; the hashes that decide what restarts and what pairs.
    views                Typed views of the Kubernetes objects that the planners read.
    api, errors          The resource's schema and rules.
"""
