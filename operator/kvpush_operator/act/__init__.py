"""Writes to the cluster. `actor` carries out a plan's actions, and decides nothing."""
