"""The lab's own `loads`, and the `cuts` that fit a trace to its engines. `kvpush_capacity.traces` reads them."""
