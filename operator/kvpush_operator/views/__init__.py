"""Small typed views of Kubernetes objects. Each has only the fields that kvpush reads, under Kubernetes' own names.

The cache parses an object into its view once, when it arrives, so no planner handles a raw manifest.
"""
