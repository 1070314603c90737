"""The DisaggregatedInference resource. Its typed model is the one source of the CRD. Start at `spec`."""
