"""The part of kvpush that runs inside vLLM.

An init container copies this package into the user's unmodified vLLM image, so it imports only what vLLM already
needs. `contract` is what the router and the operator know of an engine; only `vllm_adapter` imports vLLM.
"""
