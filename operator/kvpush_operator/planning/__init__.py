"""Decisions, as pure functions from what was observed."""
