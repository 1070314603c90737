"""All that the connector knows of vLLM. Nothing else in kvpush imports vLLM, or touches an object of vLLM's.

vLLM's private names move with each release. `protocols` lists every one that is used, with its type, and
`expectations` holds the running vLLM against that list at start-up. So an unknown vLLM fails clearly, and never
corrupts a cache.

- `hooks` has the base class of the connector, and the classes that travel with vLLM's steps and statistics.
- `core` and `request` serve the engine core, and `server` and `frontend` the API server.
- `rank` serves each worker. A `recorder` learns where a block's bytes go from vLLM's own worker (`toolbox`).
- `kv_layout` chooses the cache's layout, from a `survey` of the ranks.
"""
