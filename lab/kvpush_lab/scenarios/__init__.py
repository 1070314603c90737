"""Fault and rollout stories on the local cluster. Each returns figures, and the promises that it found broken."""
