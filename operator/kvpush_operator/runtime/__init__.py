"""The operator's I/O. Watches fill a cache and enqueue; one level-triggered `reconcile` does everything else."""
