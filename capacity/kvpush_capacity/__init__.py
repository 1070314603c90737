"""Finds how much load engines can serve: by measuring them for `kvpush bench`, or by simulation for `kvpush size`.

Both ask the same question in the same way. A load from `traces` is cut into a `trial` at some rate, `goodput` says
which of its requests met the objectives, and `rate_search` chooses the next rate. `bench` sends a trial to real
engines. The `simulator` runs it on `hardware`, for the layouts that `sizing` tries. The lab uses all of it too.
"""
