"""Loads to replay: when each request came, how long it and its answer were, and which prefixes it shared.

`requests` has the types. `files` reads a trace, in one of the `public` formats or as `router_log` lines, and
`synthetic` makes one up. `sessions` turns agents' turns into a trace, and `text` gives each request its words. A `load`
is a trace that is ready to be sampled at any rate.
"""
