"""What the GPU runner's tests put inside an engine.

`models` and `witness` serve on a GPU too, where the plugin is importable but not installed. `platform`, `worker` and
`interpreter` run vLLM's GPU runner on a CPU.
"""
