"""A seeded simulation of serving a trace. The routers' scheduler and the engines' load meter are the real ones.

`engine` stands in for a paced vLLM, step by step. `fleet` has the routers, and runs a trace by the clock of `events`.
"""
