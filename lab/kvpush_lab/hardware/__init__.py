"""What one engine's GPUs and link can do.

`profiles` has the figures, and `fit` makes them from measured runs. The simulator takes a profile as it is, and
`paced_model` makes a real vLLM keep to it.
"""
