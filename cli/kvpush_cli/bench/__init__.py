"""`kvpush bench`. `run` shows it from top to bottom.

It makes a `job`, whose pod sends the load, and reaches that by `remote`. `users` keeps it off a resource that is in
use. The `report` has the figures and the `verdict`, which `table` and `page` show.
"""
