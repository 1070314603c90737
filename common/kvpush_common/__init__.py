"""What the operator and the router share: labels, the pairing plan, a Kubernetes client and logging."""
