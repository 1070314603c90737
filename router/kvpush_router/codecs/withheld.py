"""The routes of vLLM that the router does not serve, each group with the reason that its 404 gives.

A test fails if a qualified vLLM has a route that is neither here nor in `routes`.
"""

_GROUPS = {
    "It controls one engine, or shows its insides.": """
        /abort_requests /checkpoint/prepare /checkpoint/restore /checkpoint/status /collective_rpc
        /finish_weight_update /get_world_size /init_weight_transfer_engine /is_paused /is_scaling_elastic_ep
        /is_sleeping /kv_event_sources /pause /release_kv_cache_memory /reset_encoder_cache /reset_mm_cache
        /reset_prefix_cache /resume /scale_elastic_ep /server_info /shutdown_weight_transfer_engine /sleep
        /start_draft_weight_update /start_profile /start_weight_update /stop_profile /update_weight_version
        /update_weights /v1/fault_tolerance/apply /v1/fault_tolerance/status /wake_up /weight_checker /weight_info
    """,
    "It would change one engine, and not the others. Name adapters in the resource's model.adapters.": """
        /adapters /adapters/{adapter_name} /v1/load_lora_adapter /v1/unload_lora_adapter
    """,
    "It reports on one engine. The router has /ready and /metrics.": "/health_generate /load /readyz",
    "It needs a pooling model, which has no KV cache to hand over.": """
        /classify /pooling /rerank /score /v1/embeddings /v1/rerank /v1/score /v2/embed /v2/rerank
    """,
    "It takes uploaded audio or a WebSocket, and the router takes only JSON.": """
        /v1/audio/transcriptions /v1/audio/translations /v1/realtime
    """,
    "It is a part for building another front end, with which a client could set up KV transfers.": """
        /inference/v1/abort_requests /inference/v1/generate /v1/chat/completions/derender /v1/chat/completions/render
        /v1/completions/derender /v1/completions/render /v1/messages/render /v1/responses/render
        /inference/v1/render_fingerprint
    """,
    "It takes no cache salt, so it could not keep tenants apart.": "/cohere/v2/chat /cohere/v2/chat/render",
    "It describes an engine's routes, many of which are closed here.": """
        /docs /docs/oauth2-redirect /openapi.json /redoc /static
    """,
}
WITHHELD = {path: reason for reason, paths in _GROUPS.items() for path in paths.split()}
