"""All that the connector knows of vLLM. Nothing else in kvpush imports vLLM, or touches an object of vLLM's.

vLLM's private names move with each release. `protocols` lists every one that is used, with its type, and `checks`
holds the running vLLM against that list at start-up. So an unknown vLLM fails clearly, and never corrupts a cache.

- `hooks` has the base class of the connector, and the classes that travel with vLLM's steps and statistics.
- `core` and `request` serve the engine core, `rank` each worker, and `server` and `frontend` the API server.
"""
