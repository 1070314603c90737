"""Long stories: on the local cluster, on plain processes, or simulated. Each returns a verdict on its figures."""
