"""Runs engines on vLLM's GPU runner: on a GPU, or on a CPU in Triton's interpreter. Start at `engines`."""
