"""The layer that touches vLLM. Its modules can be imported only inside an engine.

The state machines run in the engine core, beside vLLM's scheduler (`scheduler`, `prefill_scheduler`,
`decode_scheduler`). Each rank's worker (`prefill_worker`, `decode_worker`) moves the bytes. Orders and reports travel
between the two with vLLM's steps (`steps`). Only `internals` uses vLLM's private names.
"""
