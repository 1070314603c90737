"""Builders: a resource goes in, and Kubernetes objects come out."""
