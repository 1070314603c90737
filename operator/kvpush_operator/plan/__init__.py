"""Decides what to do about a resource, and what to say about it. It does no I/O. The pairing plan is in `pairing`.

Start at `planner`, whose `plan` turns `inputs` into `actions`.
- `pod_removal` alone removes a serving pod directly, on the word of `reachability`, `gang_scheduling` or `repairs`.
- `pod_upkeep` patches pods.
- `children` writes what the spec asks for, and its `_next_sets` begins a rollout. `rollout` gives each further step,
  `preemption` may hold a failing revision at zero, and `budgets` says what a drain must leave. Those stop pods only by
  a StatefulSet's count.
- `counts` and `forced_roll` first turn the spec as it is written into the spec as it should run.
- `trial` says how far a new revision may go, or puts the last good one in its place. `review` judges its checks, with
  `preflight` and `canary`, and stores the results in the `revision_history`.
- `adapters` tells the pods which LoRA adapters to have.

`problems` explains stuck pods, and `readiness`, `progress` and `status` sum it all up.
"""
