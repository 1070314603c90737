"""`kvpush verify`: chooses pairs, has `kvpush_common.verify` check and time each, and reports."""
