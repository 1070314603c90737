"""The part of kvpush that runs inside vLLM.

An init container copies this package into the user's unmodified vLLM image, so it imports only what vLLM already
needs. `contract` is what the router and the operator know of an engine; only `vllm_adapter` imports vLLM.

The `launcher` gets the pod its `files`, and starts vLLM. In a pod with no GPU, it only runs the `preflight`. A request
passes through these, in order:

    routes              The middleware in vLLM's API server. It checks the key, and serves kvpush's own routes.
    serving.watcher     Follows the request's outputs, to mark its stream for a resume and to name its faults.
    engine.connector    What vLLM's core and ranks call. It hands a leg to `engine.scheduler`.
    handoff             The protocol between the two endpoints' cores.
    transport           Writes the KV from prefill's ranks to decode's.
"""
