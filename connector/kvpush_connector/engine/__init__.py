"""Joins the handoff protocol and the transport to a running engine. It reaches vLLM only through `vllm_adapter`.

Start at `connector`. The state machines run in the core, beside vLLM's scheduler (`scheduler`, `prefill_scheduler`,
`decode_scheduler`). Each rank has a worker (`prefill_worker`, `decode_worker`). Decode's orders and reports travel with
vLLM's steps (`steps`), because vLLM must hear of each receive that way. Prefill's writes do not wait for a step.

A decode endpoint has prefill's parts too, so that it can *stand in* when a router sends it a prefill leg.

Any endpoint can also move a cached prefix to any other: its `lender` finds the blocks, and the other's `borrower` takes
them. The `cache_ledger` says what routers will find here, and the `estate` hands that over in a drain.
"""
