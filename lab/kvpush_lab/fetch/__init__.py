"""Fetches the programs and the model into the lab's folder, each only once."""
