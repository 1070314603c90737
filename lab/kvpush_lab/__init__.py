"""A local Kubernetes cluster and GPU-free vLLM, for the demo, the tests and the scenarios."""
