"""The layer that touches vLLM. Its modules can be imported only inside an engine."""
