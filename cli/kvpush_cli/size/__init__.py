"""`kvpush size`: gathers what is known of a model and its engines, has `kvpush_capacity.sizing` search, and prints."""
