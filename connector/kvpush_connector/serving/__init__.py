"""What kvpush adds to vLLM's API server. `engine` answers the routes in `kvpush_connector.routes`.
`access` says who may call, `open_requests` lists the calls that are under way, and `adapters` loads LoRA adapters.

The other modules serve a router's requests, in the format of `kvpush_connector.journal`.
`watcher` hooks into the server, and follows its drain. It makes a `request.WatchedRequest` for each HTTP request, which
finds out whose fault an error is. A stream also gets a `recorder`, which writes its journal and replays an earlier one.
"""
