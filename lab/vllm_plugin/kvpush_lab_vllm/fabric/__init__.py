"""The engine's side of `kvpush-lab scenario fabric`. Start at `__main__`.

The writer, its thread, the handshake and vLLM's cache planning and descriptor code are the real ones, and run in real
time. Only NIXL and the link are a model (`link`), and no byte is copied.
"""
