"""Builders: a resource goes in, and Kubernetes objects come out. Start at `children`."""
